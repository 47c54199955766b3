"""The answer that every system must give before it is timed, worked out in float64."""

import numpy as np

from benchmarks.workload import EPSILON, L1, L2, LR, first_rows, group

STEPS = 4
TOLERANCE = LR / 100  # a hundredth of what one step moves a weight


def _adagrad(w, g, h, unused, step):
    h = h + g * g
    return w - LR * g / (np.sqrt(h) + EPSILON), h, unused


def _rowwise_adagrad(w, g, h, unused, step):
    h = h + (g * g).mean(1, keepdims=True)
    return w - LR * g / (np.sqrt(h) + EPSILON), h, unused


def _ftrl(w, g, n, z, step):
    root = np.sqrt(n + g * g)
    z = z + g - w * (root - np.sqrt(n)) / LR
    return np.where(np.abs(z) > L1, (L1 * np.sign(z) - z) / (root / LR + L2), 0), n + g * g, z


def _adam(w, g, m, v, step):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return w - LR * np.sqrt(1 - 0.999**step) / (1 - 0.9**step) * m / (np.sqrt(v) + 1e-8), m, v


RULES = {"adagrad": _adagrad, "rowwise": _rowwise_adagrad, "ftrl": _ftrl, "adam": _adam}


class WrongAnswerError(Exception):
    pass


class Reference:
    """Follows a fresh table through its first batches, for as many checks as are made in a row."""

    def __init__(self, work, rule="adagrad"):
        self._rule, self._gradient = RULES[rule], work.gradient.astype(np.float64)
        keys, places = np.unique(work.ids[:STEPS], return_inverse=True)
        self._batches = places.reshape(STEPS, -1)
        weights = first_rows(keys, work.gradient.shape[1]).astype(np.float64)
        self._columns = [weights, np.zeros_like(weights), np.zeros_like(weights)]
        self._step = 0

    def check(self, step):
        """`step(k)` pulls batch k, pushes to it and returns what it pulled. Returns the error."""
        errors = []
        for k, places in enumerate(self._batches):
            errors.append(np.abs(np.asarray(step(k)) - self._columns[0][places]).max())
            rows, _, order, starts = group(places)
            summed = np.add.reduceat(self._gradient[order], starts)
            self._step += 1
            w, *state = (column[rows] for column in self._columns)
            updated = self._rule(w, summed, *state, self._step)
            for column, values in zip(self._columns, updated, strict=True):
                column[rows] = values
        return _accept(np.max(errors))


class BagReference:
    """The same for tables of bags under Adagrad, whose steps return the bags' sums."""

    def __init__(self, work):
        self._gradient, self._tables = work.gradient.astype(np.float64), []
        for ids in work.ids:
            keys, places = np.unique(ids[:STEPS], return_inverse=True)
            weights = first_rows(keys, work.gradient.shape[2]).astype(np.float64)
            self._tables.append(
                (places.reshape(ids[:STEPS].shape), weights, np.zeros_like(weights))
            )

    def check(self, step, rank=0, ranks=1):
        """`step(k)` trains on batch k and returns the sums of this rank's share of the examples.

        Rounding grows with a bag's length, so a sum's error is divided by the root of that.
        """
        errors = []
        for k in range(STEPS):
            sums = np.split(np.asarray(step(k)), len(self._tables), 1)
            for table, (batches, w, h) in enumerate(self._tables):
                length = batches.shape[2]
                expected = w[np.split(batches[k], ranks)[rank]].sum(1)
                errors.append(np.abs(sums[table] - expected).max() / np.sqrt(length))
                rows, _, order, starts = group(batches[k].reshape(-1))
                summed = np.add.reduceat(self._gradient[order // length, table], starts)
                w[rows], h[rows], _ = _adagrad(w[rows], summed, h[rows], None, None)
        return _accept(np.max(errors))


def check_dense(step, gradient):
    """`step()` pulls, pushes and returns what it pulled. With one gradient Adam moves by `LR`."""
    before, after = (np.array(step()) for _ in range(2))
    error = np.abs(after - before + LR * np.sign(gradient))
    return _accept(error[np.abs(gradient) > 0.01].max())


def _accept(error):
    if not error <= TOLERANCE:
        raise WrongAnswerError(f"off by {error:.3g}; at most {TOLERANCE:.3g} is allowed")
    return float(error)
