"""AUC, log loss, GAUC and calibration. Only what they need is kept of each row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Doubles, Floats, Ints
from ps.errors import Error
from ps.train.data import Batch

SCORING_ROWS = 4096  # Rows are scored in batches of this size.
NO_GAUC = "Note: there is no GAUC, since no group has both a positive and a negative row"
FIGURES = ("auc", "logloss", "gauc", "calibration")


class Scored(NamedTuple):
    """Some rows with their log odds. With several labels, the first two have a column for each."""

    labels: NDArray[np.bool_]
    odds: Floats
    weights: Floats | None = None
    groups: Ints | None = None

    @classmethod
    def of(cls, batch: Batch, odds: Floats) -> "Scored":
        return cls(np.asarray(batch.labels, bool), odds, batch.row_weights, batch.groups)


@dataclass(frozen=True)
class Evaluation:
    """How well a model scores one dataset. With several labels, the figures are means over them."""

    auc: float | None  # This is None if all labels are the same.
    logloss: float
    gauc: float | None = None  # This is None unless some group has both labels.
    calibration: float | None = None  # This is None if no label is positive.
    labels: dict[str, "Evaluation"] = field(default_factory=dict)  # It is empty for one label.

    def __str__(self) -> str:
        auc = "undefined, as all labels are equal" if self.auc is None else f"{self.auc:.4f}"
        text = f"AUC {auc}, log loss {self.logloss:.4f}"
        for name, value in (("GAUC", self.gauc), ("calibration", self.calibration)):
            text += "" if value is None else f", {name} {value:.4f}"
        return text

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Evaluation":
        labels = {name: cls(**own) for name, own in data["labels"].items()}
        return cls(**{key: data[key] for key in FIGURES}, labels=labels)

    def lines(self, start: str) -> list[str]:
        """Returns what to print: these figures after `start`, and then each label's."""
        return [f"{start}{self}", *(f"  {name}: {own}" for name, own in self.labels.items())]


def figures_of(evaluation: Evaluation | None, prefix: str = "") -> dict[str, Any]:
    """Returns an evaluation's part of `--json`."""
    labels = {
        name: {key: getattr(own, key) for key in FIGURES}
        for name, own in (evaluation.labels if evaluation else {}).items()
    }
    return {prefix + key: getattr(evaluation, key, None) for key in FIGURES} | {
        f"{prefix}labels": labels
    }


def measure(parts: Sequence[Scored], names: Sequence[str] = ()) -> Evaluation:
    """`names` are those of the labels, if there are several."""
    columns: Any = zip(*parts, strict=True)
    rows = Scored(*(None if own[0] is None else np.concatenate(own) for own in columns))  # type: ignore[arg-type]
    if not np.isfinite(rows.odds).all():
        raise Error("the model's scores are not finite: train it with a lower --lr")
    if rows.labels.ndim == 1:
        return _measure_one(rows)
    labels = {
        name: _measure_one(rows._replace(labels=rows.labels[:, i], odds=rows.odds[:, i]))
        for i, name in enumerate(names)
    }
    values = {key: [getattr(one, key) for one in labels.values()] for key in FIGURES}
    means: dict[str, Any] = {k: None if None in own else fmean(own) for k, own in values.items()}
    return Evaluation(**means, labels=labels)


def probabilities(odds: Floats) -> Doubles:
    return np.asarray(np.exp(-np.logaddexp(0, -odds, dtype=np.float64)))


def _measure_one(rows: Scored) -> Evaluation:
    from sklearn.metrics import roc_auc_score  # It is slow to load, and workers never need it.

    labels, odds = rows.labels, rows.odds
    weights = None if rows.weights is None else rows.weights.astype(np.float64)
    losses = np.logaddexp(0, np.where(labels, -odds, odds), dtype=np.float64)
    logloss, rate, mean = (
        float(np.average(values, weights=weights))
        for values in (losses, labels, probabilities(odds))
    )
    counted = labels if weights is None else labels[weights > 0]
    mixed = counted.any() and not counted.all()
    return Evaluation(
        float(roc_auc_score(labels, odds, sample_weight=weights)) if mixed else None,
        logloss,
        None if rows.groups is None else _group_auc(labels, odds, weights, rows.groups),
        mean / rate if rate else None,
    )


def _group_auc(
    labels: NDArray[np.bool_], odds: Floats, weights: Doubles | None, groups: Ints
) -> float | None:
    """Returns the mean AUC of the groups that have both labels, each weighted by its rows.

    It takes one sort, where a call of scikit-learn for each of millions of users would take hours.
    """
    order = np.lexsort((odds, groups))
    labels, odds, groups = labels[order], odds[order], groups[order]
    weights = np.ones(len(order)) if weights is None else weights[order]
    begins_group = np.append(True, groups[1:] != groups[:-1])
    ties = np.flatnonzero(begins_group | np.append(True, odds[1:] != odds[:-1]))
    positive, negative = (np.add.reduceat(weights * side, ties) for side in (labels, ~labels))
    starts = np.flatnonzero(begins_group[ties])
    below = np.cumsum(negative) - negative
    below -= np.repeat(below[starts], np.diff(starts, append=len(ties)))
    ordered, positive, negative = (
        np.add.reduceat(values, starts)
        for values in (positive * (below + negative / 2), positive, negative)
    )
    if not (mixed := (positive > 0) & (negative > 0)).any():
        return None
    aucs = ordered[mixed] / (positive * negative)[mixed]
    return float(np.average(aucs, weights=(positive + negative)[mixed]))
