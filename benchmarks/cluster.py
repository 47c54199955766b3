"""Times a launch, the recovery of a killed shard and the pause of scaling, on a private Ray.

python -m benchmarks.cluster [--gigabytes 1] [--rounds 3]
"""

import argparse
import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ps

DIM = 64
ROW_BYTES = 2 * DIM * 4  # weights and Adagrad's sums
BATCH = 1 << 16
SETTLE_SECONDS = 15  # between kills, as between real failures


def fill(client: ps.Client, gigabytes: float) -> float:
    """Returns the gigabytes that the cluster then holds."""
    client.create_table("items", DIM, optimizer=ps.Adagrad(lr=0.05))
    rows = int(gigabytes * 1e9 / ROW_BYTES)
    gradients = np.ones((BATCH, DIM), np.float32)
    for start in range(0, rows, BATCH):
        ids = np.arange(start, min(start + BATCH, rows))
        client.push({"items": ps.GradientSlice(ids, gradients[: len(ids)])})
    return rows * ROW_BYTES / 1e9


def timed_push(client: ps.Client) -> float:
    start = time.perf_counter()
    client.push({"items": ps.GradientSlice(np.arange(256), np.ones((256, DIM), np.float32))})
    return time.perf_counter() - start


def launch_seconds() -> float:
    start = time.perf_counter()
    with ps.launch(2):
        return time.perf_counter() - start


def recovery_seconds(gigabytes: float, rounds: int) -> list[float]:
    found = []
    with ps.launch(1) as cluster, ps.connect(cluster.address, timeout=600) as client:
        fill(client, gigabytes)
        for _ in range(rounds):
            time.sleep(SETTLE_SECONDS)
            os.kill(client.status()["shards"][0]["pid"], signal.SIGKILL)
            found.append(timed_push(client))
    return found


def scaling_pauses(gigabytes: float) -> dict[str, float]:
    """A worker's longest wait for one push, for each gigabyte that the cluster holds."""
    found = {}
    with (
        ps.launch(2) as cluster,
        ps.connect(cluster.address, timeout=600) as client,
        ps.connect(cluster.address, timeout=600) as operator,
        ThreadPoolExecutor(1) as pool,
    ):
        held = fill(client, gigabytes)
        for before, after in ((2, 4), (4, 3)):
            scaling = pool.submit(operator.scale, after)
            longest = 0.0
            while not scaling.done():
                longest = max(longest, timed_push(client))
                time.sleep(0.01)
            scaling.result()
            found[f"pause of scaling {before} to {after} shards, per GB held"] = longest / held
    return found


def report(what: str, seconds: list[float]) -> None:
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
    print(f"{what}: median {statistics.median(seconds):.2f} s ({spread})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0, help="of weights and state")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    size, rounds = arguments.gigabytes, arguments.rounds
    launch_seconds()  # fills the kernels' cache
    report("launch of 2 shards", [launch_seconds() for _ in range(rounds)])
    report(f"kill -9 of a {size:g} GB shard to the next push", recovery_seconds(size, rounds))
    pauses = [scaling_pauses(size) for _ in range(rounds)]
    for what in pauses[0]:
        report(what, [each[what] for each in pauses])


if __name__ == "__main__":
    main()
