"""What one namespace should hold, in plain dicts and float64, with no code of the product's."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import ps

STATE = {"sgd": (), "momentum": ("m",), "adagrad": ("h",), "adam": ("m", "v")}
_ACCUMULATOR = 4.0


class Rule(NamedTuple):
    kind: str
    lr: float
    alpha: float | None = None  # That of the average, if it keeps one.

    def optimizer(self):
        ema = self.alpha and ps.Ema(self.alpha)
        if self.kind == "adagrad":
            return ps.Adagrad(self.lr, initial_accumulator=_ACCUMULATOR, ema=ema)
        if self.kind == "adam":
            return ps.Adam(self.lr, beta1=0.5, beta2=0.75, ema=ema)
        return ps.Sgd(self.lr, momentum=0.5 * (self.kind == "momentum"), ema=ema)

    def update(self, row, g, t):
        if self.kind == "momentum":
            g = row["m"] = 0.5 * row["m"] + g
        elif self.kind == "adagrad":
            row["h"] = row["h"] + g * g
            g = g / np.sqrt(row["h"])
        elif self.kind == "adam":
            row["m"], row["v"] = 0.5 * row["m"] + 0.5 * g, 0.75 * row["v"] + 0.25 * g * g
            g = row["m"] / (1 - 0.5**t) / np.sqrt(row["v"] / (1 - 0.75**t))
        row["w"] = row["w"] - self.lr * g


@dataclass
class Plain:
    """A table, or with `fixed` a parameter of so many rows."""

    width: int
    initial: float
    rule: Rule
    fixed: int = 0
    frozen: bool = False
    max_age: int | None = None
    min_count: int = 1
    step: int = 0
    t: int = 0  # The steps since the state was begun.
    rows: dict = field(default_factory=dict)
    written: dict = field(default_factory=dict)  # The step at which each row was last written.
    sightings: set = field(default_factory=set)

    def __post_init__(self):
        for id_ in range(self.fixed):
            self._start(id_, np.full(self.width, self.initial))

    @property
    def columns(self):
        return ("w", *STATE[self.rule.kind], *(["ema"] if self.rule.alpha else []))

    def push(self, gradients):
        """`gradients` has the merged gradient of each id."""
        self.step, self.t = self.step + 1, self.t + 1
        for id_, g in gradients.items():
            if id_ not in self.rows:
                if self.min_count > 1 and id_ not in self.sightings:
                    self.sightings.add(id_)
                    continue
                self._start(id_, np.full(self.width, self.initial))
            self.rule.update(self.rows[id_], g, self.t)
            self.written[id_] = self.step
        if alpha := self.rule.alpha:
            for row in self.rows.values():
                row["ema"] = (
                    row["w"] if self.t == 1 else alpha * row["ema"] + (1 - alpha) * row["w"]
                )
        self._evict()

    def assign(self, ids, values, reset_state):
        for id_, value in zip(ids, values, strict=True):
            if reset_state or id_ not in self.rows:
                self._start(id_, value)
            self.rows[id_]["w"], self.written[id_] = value, self.step + 1
        self._evict()

    def delete(self, ids):
        for id_ in ids:
            self.rows.pop(id_, None)

    def keeps_state(self, rule):
        return rule is None or (rule.kind == self.rule.kind and (rule.alpha or not self.rule.alpha))

    def set_rule(self, rule, reset_state):
        self.frozen, self.rule = rule is None, rule or self.rule
        for id_, row in self.rows.items():
            if reset_state:
                self._start(id_, row["w"])
            elif self.rule.alpha:
                row.setdefault("ema", row["w"])
        self.t *= not reset_state

    def set_max_age(self, max_age):
        self.max_age = max_age
        self._evict()

    def set_min_count(self, min_count):
        self.min_count = min_count
        self.sightings = self.sightings if min_count > 1 else set()

    def check(self, what, found):
        """`found` has each column that was read, as a dict from id to row."""
        for column, rows in found.items():
            assert rows.keys() == self.rows.keys(), (
                f"{what} has the ids {sorted(rows)}, but may only hold {sorted(self.rows)}"
            )
            if rows:
                expected = np.array([self.rows[id_][column] for id_ in rows])
                values = np.array([*rows.values()])
                assert values.shape == expected.shape and np.allclose(
                    values, expected, 1e-4, 1e-4
                ), f"{column} of {what} is\n{values}\nbut may only hold\n{expected}"

    def _start(self, id_, weights):
        starts = {"w": weights, "ema": weights, "h": np.full(self.width, _ACCUMULATOR)}
        self.rows[id_] = {c: starts.get(c, np.zeros(self.width)) for c in self.columns}

    def _evict(self):
        if self.max_age:
            self.delete([i for i in self.rows if self.written[i] <= self.step - self.max_age])
