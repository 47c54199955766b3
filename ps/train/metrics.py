"""AUC and log loss. Only a label and a score are kept for each row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Doubles, Floats
from ps.errors import Error

Scored = tuple[NDArray[np.bool_], Floats]  # These are the labels and the log odds of some rows.
SCORING_ROWS = 4096  # Rows are scored in batches of this size.


@dataclass(frozen=True)
class Evaluation:
    """How well a model scores one dataset."""

    auc: float | None  # This is None if all labels are the same.
    logloss: float

    def __str__(self) -> str:
        auc = "undefined, as all labels are equal" if self.auc is None else f"{self.auc:.4f}"
        return f"AUC {auc}, log loss {self.logloss:.4f}"


def measure(parts: Sequence[Scored]) -> Evaluation:
    from sklearn.metrics import roc_auc_score  # It is slow to load, and workers never need it.

    labels = np.concatenate([labels for labels, _ in parts])
    odds = np.concatenate([odds for _, odds in parts])
    if not np.isfinite(odds).all():
        raise Error("the model's scores are not finite: train it with a lower --lr")
    logloss = np.logaddexp(0, np.where(labels, -odds, odds), dtype=np.float64).mean()
    mixed = labels.any() and not labels.all()
    return Evaluation(float(roc_auc_score(labels, odds)) if mixed else None, float(logloss))


def probabilities(odds: Floats) -> Doubles:
    return np.asarray(np.exp(-np.logaddexp(0, -odds, dtype=np.float64)))
