"""Optimizers with settings that the first release lacks."""

from ps.optim import Adagrad, Adam, AdamW, Ftrl, Sgd

# Between them, these have every rule that such a setting brings.
ADDED = {
    "sgd-decay": Sgd(0.1, weight_decay=0.1),
    "sgd-decay-lars": Sgd(0.1, weight_decay=0.1, lars=0.5),
    "momentum-decay": Sgd(0.1, momentum=0.9, weight_decay=0.1),
    "momentum-decay-lars": Sgd(0.1, momentum=0.9, weight_decay=0.1, lars=0.5),
    "nesterov-decay": Sgd(0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "nesterov-decay-lars": Sgd(0.1, momentum=0.9, nesterov=True, weight_decay=0.1, lars=0.5),
    "adagrad-accumulator": Adagrad(0.1, initial_accumulator=0.1),
    "adam-decay": Adam(0.1, weight_decay=0.1),
    "rowwise-adam-decay": Adam(0.1, rowwise=True, weight_decay=0.1),
    "adamw": AdamW(0.1),
    "rowwise-adamw": AdamW(0.1, rowwise=True, weight_decay=0.1),
    "warm-ftrl": Ftrl(0.5, beta=0.5, l1=0.7, l2=0.2, warm_start=True),
}
