"""A small model that uses every kind of storage, and seeded pushes for it."""

import numpy as np

import ps

IDS = np.concatenate([np.arange(-150, 150), [np.iinfo(np.int64).min, np.iinfo(np.int64).max]])
TABLES = {
    "adam": dict(dim=7, optimizer=ps.Adam(lr=0.05, ema=ps.Ema(0.7))),
    "mean": dict(dim=1, optimizer=ps.Ftrl(lr=0.5, dedup="mean")),
    "each": dict(dim=16, optimizer=ps.Adagrad(lr=0.1, rowwise=True, dedup=None)),
    "storm": dict(dim=3, optimizer=ps.Storm(lr=0.3)),
    "half": dict(dim=5, optimizer=ps.Sgd(lr=0.1, momentum=0.9), dtype="bfloat16"),
    "churn": dict(dim=2, optimizer=ps.Adagrad(lr=0.1), min_count=2, max_age=4, counters=1 << 18),
}
PARAMETERS = {
    "split": ((70_000, 4), ps.Adam(lr=0.01)),
    "lars": ((9, 2, 2), ps.Sgd(lr=0.1, lars=0.5)),
    "scalar": ((), ps.Adagrad(lr=0.1)),
}


def create(client):
    for name, options in TABLES.items():
        client.create_table(name, **options)
    rng = np.random.default_rng(0)
    for name, (shape, optimizer) in PARAMETERS.items():
        client.create_parameter(name, rng.normal(size=shape), optimizer=optimizer)


def some_bags(rng, pool="worker"):
    """A few bags, one of them empty, that are usually long enough to travel as bags."""
    sizes = rng.permutation([0, *rng.integers(1, 40, 3)])
    ids, kind = rng.choice(IDS, sizes.sum()), rng.choice(["sum", "mean", "weighted"])
    weights = rng.normal(size=len(ids)) if kind == "weighted" else None
    mode = "mean" if kind == "mean" else "sum"
    return ps.Bags(ids, sizes.cumsum() - sizes, weights=weights, mode=mode, pool=pool)


def row_for_each_id(gradient):
    """The slice that a `ps.BagGradient` stands for."""
    bags, values = gradient.bags, np.asarray(gradient.values, np.float32)
    sizes = np.diff(bags.bounds)
    rows = np.repeat(values, sizes, axis=0)
    if bags.mode == "mean":
        rows /= np.repeat(sizes, sizes).astype(np.float32)[:, None]
    return ps.GradientSlice(
        bags.ids, rows if bags.weights is None else rows * bags.weights[:, None]
    )


def gradients(step):
    rng = np.random.default_rng([1, step])
    pushed = {}
    for name, options in TABLES.items():
        ids = rng.choice(IDS, rng.integers(0, 120))
        pushed[name] = ps.GradientSlice(ids, rng.normal(size=(len(ids), options["dim"])))
        if step % 2:
            bags = some_bags(rng)
            pushed[name] = ps.BagGradient(bags, rng.normal(size=(len(bags), options["dim"])))
    for name, (shape, _) in PARAMETERS.items():
        pushed[name] = rng.normal(size=shape)
    if step % 3:
        pushed["split"] = ps.GradientSlice(rng.integers(0, 70_000, 50), rng.normal(size=(50, 4)))
    return pushed


def train(client, steps):
    for step in steps:
        client.push(gradients(step))


def everything(client):
    """All weights, state and step counts, as bytes that can be compared with ==."""
    found = {"ema": client.pull("adam", IDS, source="ema").tobytes()}
    for name in TABLES:
        found[name, "pooled"] = client.pull(name, some_bags(np.random.default_rng(2))).tobytes()
    for name in (*TABLES, *PARAMETERS):
        ids = IDS if name in TABLES else None
        found[name] = client.pull(name, ids).tobytes()
        for symbol, value in client.state(name, ids).items():
            found[name, symbol] = np.asarray(value).tobytes()
    return found


def differences(one, other):
    return [key for key in one.keys() | other.keys() if one.get(key) != other.get(key)]


def counter(client, name="count", dim=1):
    """A table in which a push of -1 adds exactly 1."""
    client.create_table(name, dim, optimizer=ps.Sgd(lr=1.0), init=ps.Zeros())


def ones(ids, name="count", dim=1):
    return {name: ps.GradientSlice(ids, -np.ones((len(ids), dim), np.float32))}
