"""The loss and the metrics, against scikit-learn and direct formulas."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

import ps
from ps.train.data import Batch
from ps.train.inputs import Inputs
from ps.train.metrics import Scored, measure, probabilities
from ps.train.worker import summed_loss

# There are few values of each kind, so that ties and groups with one label are common.
ROW = st.tuples(
    st.booleans(),
    st.sampled_from([-3, -0.5, 0, 0.25, 2]),
    st.sampled_from([0, 0.5, 1, 7]),
    st.sampled_from([-(2**63), 0, 1, 2**63 - 1]),
)


def test_a_worked_example():
    labels, odds = np.array([0, 0, 1, 1], bool), np.array([-1, 2, 2, 200], np.float32)
    evaluation = measure([Scored(labels[:1], odds[:1]), Scored(labels[1:], odds[1:])])
    reference = torch.nn.BCEWithLogitsLoss()(torch.tensor(odds), torch.tensor(labels).float())
    assert evaluation.auc == 3.5 / 4 and evaluation.logloss == pytest.approx(reference.item())
    negatives = measure([Scored(labels[:2], odds[:2])])
    assert negatives.auc is None and negatives.calibration is None
    assert probabilities(np.array([-1000, 0, 1000], np.float32)).tolist() == [0, 0.5, 1]
    with pytest.raises(ps.Error, match="not finite"):
        measure([Scored(labels, odds * np.inf)])


@given(st.lists(ROW, min_size=2, max_size=40), st.booleans())
def test_every_figure_agrees_with_scikit_learn(rows, is_weighted):
    kinds = bool, np.float32, np.float32, np.int64
    labels, odds, given_weights, groups = map(np.array, zip(*rows, strict=True), kinds)
    weights = given_weights.astype(float) if is_weighted else np.ones(len(rows))
    assume(len({*labels[weights > 0]}) == 2)
    ours = measure([Scored(labels, odds, given_weights if is_weighted else None, groups)])
    scores = 1 / (1 + np.exp(-odds.astype(float)))
    assert ours.auc == pytest.approx(roc_auc_score(labels, scores, sample_weight=weights))
    assert ours.logloss == pytest.approx(log_loss(labels, scores, sample_weight=weights))
    assert ours.calibration == pytest.approx((weights @ scores) / (weights @ labels))
    members = [(groups == group) & (weights > 0) for group in {*groups}]
    members = [own for own in members if len({*labels[own]}) == 2]
    aucs = [roc_auc_score(labels[own], scores[own], sample_weight=weights[own]) for own in members]
    sizes = [weights[own].sum() for own in members]
    assert ours.gauc == (pytest.approx(np.average(aucs, weights=sizes)) if members else None)


@pytest.mark.parametrize("shape", [(50,), (50, 3)])
def test_the_weighted_loss_is_scikit_learns(shape):
    random = np.random.default_rng(0)
    labels = (random.random(shape) < 0.4).astype(np.float32)
    odds, weights = random.normal(size=shape), random.random(50).astype(np.float32) * 1000
    ids = [np.zeros(50, np.int64)]
    batch = Batch(labels, np.empty((50, 0), np.float32), ids, [None], [None], row_weights=weights)
    ours = summed_loss(torch.tensor(odds), Inputs.of(batch), float(weights.mean())) / 50
    heads = zip(labels.reshape(50, -1).T, odds.reshape(50, -1).T, strict=True)
    theirs = [log_loss(y, 1 / (1 + np.exp(-x)), sample_weight=weights) for y, x in heads]
    assert ours.item() == pytest.approx(np.mean(theirs), rel=1e-5)
