"""The optimizers as data: their checks, their stored form and their schedules."""

import copy
import dataclasses
import itertools
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ps.errors import InvalidError
from ps.optim import (
    Adagrad,
    Adam,
    AdamW,
    DecayAdagrad,
    Ema,
    Ftrl,
    Lars,
    Optimizer,
    Sgd,
    Storm,
    schedules,
)
from ps.optim.data import as_first_released, optimizer_from_json, to_json
from ps.optim.fields import FLOAT_MAX
from tests.kernels.backends import OPTIMIZERS
from tests.optim.added import ADDED
from tests.optim.golden import CASES, FOLDER, IGNORED_BETA2, Trajectory

KINDS = [Sgd, Adagrad, Ftrl, Adam, Storm, DecayAdagrad]
COMPOSITE = schedules.Composite(schedules=[schedules.Exp(gamma=0.5)], num_iters=[3])


@pytest.mark.filterwarnings(IGNORED_BETA2)
def test_settings_survive_json_pickle_and_copying():
    averaged = Adam(ema=Ema(0.5, teacher=0.9, end=7), schedule=COMPOSITE)
    golden = [Trajectory(name).optimizer for name in CASES]
    for optimizer in [averaged, AdamW(weight_decay=0), *(OPTIMIZERS | ADDED).values(), *golden]:
        step = optimizer.step(3, sparse=True, ndim=2, total=1.0)  # This fills its caches.
        sent = optimizer_from_json(json.loads(json.dumps(to_json(optimizer))))
        for twin in (sent, pickle.loads(pickle.dumps(optimizer)), copy.deepcopy(optimizer)):
            assert twin == optimizer and hash(twin) == hash(optimizer)
            assert twin.step(3, sparse=True, ndim=2, total=1.0) == step


def test_the_stored_form_and_its_defaults_never_change():
    stored = json.loads((FOLDER.parent / "optim" / "stored.json").read_text())
    assert [data["type"] for data in stored[:6]] == [kind.__name__ for kind in KINDS]
    for kind, data in zip(KINDS, stored, strict=False):
        assert optimizer_from_json(data) == optimizer_from_json({"type": data["type"]}) == kind()
    for data in stored:
        assert to_json(optimizer_from_json(data)).items() >= data.items()


def test_equal_settings_are_equal_however_they_are_written():
    assert Sgd(1, lars=np.float32(0.5), dedup="SUM") == Sgd(1.0, lars=Lars(0.5))
    assert json.dumps(to_json(Ema(np.float64(0.5), step=1e3))) == json.dumps(
        to_json(Ema(0.5, step=np.int32(1000)))
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        Sgd().lr = 1


@pytest.mark.parametrize("kind", [*KINDS, AdamW])
@pytest.mark.parametrize("bad", [-1, np.nan, np.inf, 1e39, 10**400, "0.1", [0.1], 1j])
def test_every_field_is_checked(kind, bad):
    for field in dataclasses.fields(kind):
        with pytest.raises(InvalidError, match=f"{kind.__name__}: {field.name} must be"):
            kind(**{field.name: bad})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sgd(True), "lr must be"),
        (lambda: Sgd(None), "lr must be"),
        (lambda: Sgd(dedup="max"), '"sum", "mean" or None'),
        (lambda: Sgd(schedule=schedules.Fixed), "ps.schedules"),
        (lambda: Sgd(ema=0.99), r"ps.Ema\(0.999\)"),
        (lambda: Adagrad(epsilon=0), "above 0"),
        (lambda: Adagrad(epsilon=1e-50), "float32"),
        (lambda: Adagrad(rowwise=True, decay=0.5), "drop one"),
        (lambda: Adam(beta2=1 - 1e-9), "below 1 in float32"),
        (lambda: Storm(beta=0, grad_sq_init=0), "above 0"),
        (lambda: Ema(), "alpha"),
        (lambda: Ema(1.5), "0 to 1"),
        (lambda: Ema(0.5, step=0), "step"),
        (lambda: Ema(0.5, start=5, end=4), "at least start"),
        (lambda: Lars(trust=0), "trust"),
        (lambda: optimizer_from_json({"type": "Adamw"}), "are Adagrad, Adam, AdamW, Decay"),
        (lambda: Optimizer(), "base class"),
        (lambda: schedules.Schedule(), "base class"),
        (lambda: schedules.Step(stepsize=1.5, gamma=1), "whole number"),
        (lambda: schedules.Slope(num_iter_1=3, num_iter_2=3), "above"),
        (lambda: schedules.CompositeCosine(cosine_t_mult=0.5), "t_mult"),
        (lambda: schedules.Composite(schedules=[], num_iters=[]), "length"),
        (lambda: schedules.Composite(schedules=[COMPOSITE], num_iters=[1]), "another"),
    ],
)
def test_bad_settings_say_why(make, message):
    with pytest.raises(InvalidError, match=message):
        make()


_types = st.sampled_from(["Sgd", "Adam", "Ema", "Lars", "Composite", "Step", "Optimizer", "x", 3])
_keys = st.sampled_from(["lr", "ema", "lars", "schedule", "schedules", "num_iters", "alpha", "_"])
junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.builds(lambda t, d: {"type": t, **d}, _types | inner, st.dictionaries(_keys, inner))
    ),
    max_leaves=6,
)


@settings(max_examples=300)
@given(junk)
def test_junk_is_an_optimizer_or_an_invalid_error(data):
    try:
        optimizer = optimizer_from_json(data)
    except InvalidError:
        return
    assert optimizer.step(1, sparse=True, ndim=2) or not optimizer.enabled


def test_deep_nesting_is_refused():
    data = []
    for _ in range(5000):
        data = [data]
    with pytest.raises(InvalidError, match="nested"):
        optimizer_from_json(data)


def test_refusals():
    assert "rowwise" in Adam(rowwise=True).refusal(False)
    assert "rowwise" in Adagrad(rowwise=True).refusal(False)
    assert "decay" in Adagrad(decay=0.9).refusal(True)
    assert "lars" in Adagrad(lars=0, weight_decay=0.1).refusal(False)
    assert Adagrad(lars=0, weight_decay=0.1).refusal(True) is None
    assert [kind for kind in KINDS if not kind().mixes] == [DecayAdagrad]


@pytest.mark.parametrize("kind", KINDS)
def test_a_zero_base_rate_switches_everything_off(kind):
    off = kind(0, ema=Ema(0.5))
    assert not off.enabled and off.initial_sum is None
    assert (off.state(4, False), off.symbols(False), off.averages(False)) == ({}, {}, ())
    assert off.step(1, sparse=False, ndim=1) is None


def test_a_rate_for_one_push_does_not_linger():
    optimizer = Adagrad(0.5)
    steps = [optimizer.step(1, sparse=True, ndim=2, lr=lr) for lr in (None, 0.25, 0.0, None)]
    assert [step.coefficients["rate"] for step in steps] == [0.5, 0.25, 0, 0.5]
    assert Ftrl().step(1, sparse=True, ndim=2, lr=0.0) is None


def test_only_plain_sgd_may_merge_what_it_was_told_not_to():
    assert Sgd(dedup=None).slice_dedup == "sum"
    assert Sgd(dedup=None, momentum=0.5).slice_dedup is None
    assert Sgd(dedup=None, lars=0.5).slice_dedup is None
    assert Sgd(dedup=None, weight_decay=0.1).slice_dedup is None


def test_schedules_where_caffe2_is_undefined():
    assert [schedules.Poly(max_iter=4, power=2).rate(1, t) for t in (2, 4, 9)] == [0.25, 0, 0]
    assert schedules.Exp(gamma=2).rate(1, 10**6) == FLOAT_MAX
    assert schedules.Cyclical(stepsize=2, max_lr=1).rate(0, 1) == 0.5
    warm = schedules.Cosine(min_lr=0, max_lr=1, period=1, t_mult=3, lr_shrink=1)
    # These are the steps at which it restarts.
    assert [warm.rate(1, (3**k - 1) // 2) for k in range(12)] == [1] * 12


def test_the_first_releases_settings_are_stored_as_they_were():
    for data in json.loads((FOLDER.parent / "optim" / "stored.json").read_text()):
        optimizer = optimizer_from_json(data)
        assert json.dumps(to_json(optimizer)) == json.dumps(data)
        assert as_first_released(optimizer) == optimizer


@pytest.mark.parametrize("dedup", ["sum", "mean", None])
@pytest.mark.parametrize("name", ADDED)
def test_the_first_release_is_told_of_an_optimizer_that_takes_the_same_gradients(name, dedup):
    stored = json.loads((FOLDER.parent / "optim" / "stored.json").read_text())
    known = {data["type"]: list(data) for data in stored}
    optimizer = dataclasses.replace(ADDED[name], dedup=dedup)
    nearest = as_first_released(optimizer)
    assert list(to_json(nearest)) == known[type(nearest).__name__]
    assert nearest.slice_dedup == optimizer.slice_dedup
    for sparse in (False, True):
        assert nearest.symbols(sparse) == optimizer.symbols(sparse)
        assert bool(nearest.refusal(sparse)) == bool(optimizer.refusal(sparse))


def test_an_optimizer_continues_only_state_that_means_the_same():
    families = [
        [Sgd(), Sgd(1, weight_decay=0.1, fold_rate=True, lars=0.5, nesterov=True)],
        [Sgd(momentum=0.9), Sgd(1, momentum=0.5, nesterov=True, weight_decay=0.1)],
        [Sgd(momentum=0.9, lars=0.5), Sgd(momentum=0.9, lars=0.1)],
        [Sgd(momentum=0.9, lars=Lars(sparse=False))],
        [Sgd(momentum=0.9, fold_rate=True), Sgd(momentum=0.9, fold_rate=True, lars=0.5)],
        [Adagrad(), Adagrad(1, initial_accumulator=1, lars=0.5, schedule=COMPOSITE, dedup=None)],
        [Adagrad(rowwise=True)],
        [Adam(), Adam(1, beta1=0.5, epsilon=0.1, weight_decay=0.1), AdamW(ema=Ema(0.5))],
        [Adam(rowwise=True), AdamW(rowwise=True)],
        [Ftrl(), Ftrl(1, l1=1, warm_start=True)],
        [Storm(), Storm(1, momentum=1, grad_sq_init=1)],
        [DecayAdagrad(), DecayAdagrad(beta1=0.9)],
    ]
    for family, other in itertools.product(families, repeat=2):
        for later, earlier in itertools.product(family, other):
            assert later.continues(earlier) == (family is other), (later, earlier)


def test_only_a_set_accumulator_starts_above_zero():
    assert Adagrad(rowwise=True, initial_accumulator=0.5).initial_state == {"h": 0.5}
    assert Adagrad(0, initial_accumulator=0.5).initial_state == {}
    assert all(kind().initial_state == {} for kind in KINDS)
