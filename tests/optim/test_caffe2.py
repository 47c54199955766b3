"""The arguments, warnings and errors of Caffe2's constructors."""

import pytest

from ps import caffe2
from ps.errors import InvalidError
from ps.optim import Adagrad, Ema, Lars, Sgd, schedules

pytestmark = pytest.mark.filterwarnings("error")


def test_the_constructors_return_our_optimizers():
    made = caffe2.SgdOptimizer(0.1, "step", 0.9, 1, "MEAN", 0, stepsize=2, gamma=0.5, iter_val=8)
    assert made == Sgd(
        0.1,
        momentum=0.9,
        nesterov=True,
        fold_rate=True,
        dedup="mean",
        lars=Lars(0, sparse=False),
        schedule=schedules.Step(stepsize=2, gamma=0.5),
        first_step=9,
    )
    assert caffe2.AdagradOptimizer(engine="SIMD", counter_halflife=-1, swa_options=None) == Adagrad(
        epsilon=1e-4, dedup=None, decay_vectors=False
    )
    assert caffe2.FtrlOptimizer() == caffe2.FtrlOptimizer(lambda1=0.0, lambda2=0.0, engine=None)


@pytest.mark.parametrize("name", ["Adagrad", "Ftrl", "Adam", "Storm", "DecayAdagrad"])
def test_a_negative_rate_switches_it_off(name):
    assert not getattr(caffe2, f"{name}Optimizer")(-1).enabled


def test_ema_options():
    options = {"ema_alpha": 0.5, "ema_teacher_alpha": 0.9, "ema_end": -1, "ema_step": 2}
    adagrad = caffe2.AdagradOptimizer(ema_options=options)
    assert adagrad.ema == Ema(0.5, teacher=0.9, step=2)
    decay = caffe2.DecayAdagradOptimizer(ema_options=options)
    assert (decay.averages(False), decay.averages(True)) == (("ema", "teacher"), ())
    assert caffe2.AdagradOptimizer(ema_options={"ema_alpha": None}).ema is None


def test_adagrads_decay_hides_that_of_the_policy():
    made = caffe2.AdagradOptimizer(decay=0.5, policy="cyclical", stepsize=2)
    assert (made.decay, made.schedule.decay) == (0.5, 1)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("Adam", {"lars": 0.5}),
        ("Adam", {"weight_decay": 0.1}),
        ("Adam", {"ema_options": {"ema_alpha": 0.5}}),
        ("Adam", {"engine": "CUDNN"}),
        ("Sgd", {"gamma": 0.5}),
        ("Sgd", {"sub_policy_3_gamma": 0.5}),
        ("Sgd", {"engine": "SIMD"}),
        ("Adagrad", {"weight_decay": -1}),
        ("Adagrad", {"output_effective_lr": True}),
        ("Adagrad", {"ema_options": {"ema_step": 5}}),
        ("DecayAdagrad", {"beta2": 0.5}),
        ("DecayAdagrad", {"sparse_dedup_aggregator": "sum"}),
    ],
)
def test_what_caffe2_ignores_gives_a_warning(name, kwargs):
    constructor = getattr(caffe2, f"{name}Optimizer")
    with pytest.warns(UserWarning, match=next(iter(kwargs))) as caught:
        assert constructor(**kwargs) == constructor()
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("Sgd", {"base_learning_rate": -1}, "SgdOptimizer: base_learning_rate must be"),
        ("Sgd", {"momentum": -0.1}, "momentum must be"),
        ("Sgd", {"lars": -1}, "lars must be"),
        ("Sgd", {"momentun": 0.9}, "did you mean 'momentum'"),
        ("Sgd", {"iter_val": -1}, "iter_val must be"),
        ("Sgd", {"policy": "cos"}, "policy must be one of"),
        ("Sgd", {"policy": "step", "gamma": 0.5}, "needs stepsize"),
        ("Sgd", {"policy": "composite"}, "sub_policy_num_iters"),
        ("Sgd", {"policy": "composite", "sub_policy_num_iters": [1]}, "sub_policy_0_policy"),
        ("Adagrad", {"rowwise": True}, "did you mean 'rowWise'"),
        ("Adagrad", {"lr": 0.1}, "alpha"),
        ("Adam", {"base_learning_rate": 0.1}, "alpha"),
        ("Adagrad", {"sparse_dedup_aggregator": "max"}, "sparse_dedup_aggregator must be"),
        ("Adagrad", {"engine": "SIMD_Q_FP16"}, "engine"),
        ("Adagrad", {"counter_halflife": 5}, "does not implement"),
        ("Adagrad", {"ema_options": {"alpha": 0.5}}, "ema_alpha"),
        ("Adagrad", {"ema_options": {"ema_alpha": 2}}, "ema_alpha must be"),
        ("Adagrad", {"ema_options": {"ema_alpha": 1, "ema_end": 0}}, "ema_end must be"),
        ("Adam", {"enableRAdam": True}, "does not implement"),
        ("Ftrl", {"policy": "fixed"}, "no argument 'policy'"),
        ("Ftrl", {"lambda1": -1}, "lambda1 must be"),
    ],
)
def test_errors_use_caffe2s_names(name, kwargs, message):
    with pytest.raises(InvalidError, match=message):
        getattr(caffe2, f"{name}Optimizer")(**kwargs)
