"""Recommends from a model server while the model trains.

python examples/nearest_neighbours.py

Retrieval searches an index of all the items, which a scan rebuilds now and then. Ranking scores the
few candidates with rows that are fresh. The index here is exact; for millions of items, add the
same batches to one of Faiss or ScaNN.
"""

import threading
import time

import numpy as np

import ps

USERS, ITEMS, CANDIDATES, SHOWN = 300, 1000, 50, 10
tastes, traits = (np.random.default_rng(n).normal(size=(n, 4)) for n in (USERS, ITEMS))


def train(client, random):
    """Takes one step of matrix factorisation on new ratings."""
    users, items = random.integers(USERS, size=512), random.integers(ITEMS, size=512)
    rows = client.pull_many({"users": users, "items": items})
    error = (rows["users"] * rows["items"]).sum(1) - (tastes[users] * traits[items]).sum(1)
    client.push(
        {
            "users": ps.GradientSlice(users, error[:, None] * rows["items"]),
            "items": ps.GradientSlice(items, error[:, None] * rows["users"]),
        }
    )


def keep_training(client, steps):
    random = np.random.default_rng(1)
    for _ in range(steps):
        train(client, random)
        time.sleep(0.005)  # New ratings take a while to arrive.


class Index:
    """Finds the items with the largest inner products."""

    def __init__(self, reader):
        ids, rows = zip(*reader.scan("items"), strict=True)
        self.ids, self.rows = np.concatenate(ids), np.concatenate(rows)

    def search(self, queries, count):
        return self.ids[np.argpartition(-queries @ self.rows.T, count)[:, :count]]


def recommend(reader, index, users):
    queries = reader.pull("users", users)
    candidates = index.search(queries, CANDIDATES)
    scores = np.einsum("ud,ucd->uc", queries, reader.pull("items", candidates))
    return np.take_along_axis(candidates, np.argsort(-scores)[:, :SHOWN], axis=1)


def precision(shown, users):
    """Returns the share of what was shown that is among each user's true favourites."""
    favourites = np.argsort(-tastes[users] @ traits.T)[:, :SHOWN]
    return np.mean([np.isin(a, b) for a, b in zip(shown, favourites, strict=True)])


with ps.launch(shards=2) as cluster, ps.connect(cluster.address) as client:
    for name in ("users", "items"):
        client.create_table(name, dim=8, optimizer=ps.Adagrad(lr=0.3), init=ps.Normal(std=0.1))
    train(client, np.random.default_rng(0))
    trainer = threading.Thread(target=keep_training, args=(client, 500))

    with (
        ps.serve(follow=cluster.address, token=cluster.read_token) as server,
        ps.connect(server.address, token=server.token) as reader,
    ):
        trainer.start()
        users, built_at = np.arange(USERS), -np.inf
        while trainer.is_alive():
            if time.monotonic() - built_at > 1:
                index, built_at = Index(reader), time.monotonic()
            found, status = precision(recommend(reader, index, users), users), reader.status()
            step, lag = status["parameters"]["items"]["step"], status["lag_seconds"]
            print(f"step {step}: precision {found:.2f}, lag {lag:.1f} s")
            time.sleep(0.5)
