"""Matrix factorisation in plain numpy, on any number of workers.

shardwell run --shards 2 --workers 2 -- python examples/numpy_worker.py
"""

import numpy as np

import ps

tastes, traits = np.random.default_rng(0).normal(size=(2, 200, 4))  # what there is to learn

with ps.connect() as client:
    for name in ("users", "items"):  # every worker may create them: the first one wins
        client.create_table(name, dim=8, optimizer=ps.Adagrad(lr=0.3), init=ps.Normal(std=0.1))

    random = np.random.default_rng([1, client.rank])
    for step in range(301):
        users, items = random.integers(200, size=(2, 512))
        ratings = (tastes[users] * traits[items]).sum(axis=1)

        rows = client.pull_many({"users": users, "items": items})
        error = (rows["users"] * rows["items"]).sum(axis=1) - ratings
        client.push(
            {
                "users": ps.GradientSlice(users, error[:, None] * rows["items"]),
                "items": ps.GradientSlice(items, error[:, None] * rows["users"]),
            }
        )
        if step % 100 == 0:
            print(f"step {step}: loss {np.mean(error**2):.4f}")
