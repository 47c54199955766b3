"""Quality and speed of `shardwell train` against the number of workers, in each mode.

    python -m benchmarks.train_workers DATA --picture docs/workers.png

DATA has the folders movielens-watch and movielens-like. DeepFM is trained on each with three seeds,
and with the same --batch-size in every mode.

Two cores cannot show what more workers gain. So the last measurement replaces each step's
computation by a sleep of 10 to 50 ms, and gives a worker the same batch in every mode.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean

from torch import nn

from benchmarks.charts import by_workers
from benchmarks.train_support import print_table, train
from ps.protocol.warmup import MODES
from ps.train.data import write_click_log

SETS = {"watch": ("--epochs", 2), "like": ("--ignore", "timestamp")}
SLEEP, SLEEPING_BATCH = (0.010, 0.050), 16


class Sleeper(nn.Module):
    """It pulls and pushes as any model does."""

    def __init__(self, setup):
        super().__init__()
        self.embedding, self.head = setup.embedding(), nn.Linear(setup.dim, 1)

    def forward(self, inputs):
        odds = self.head(self.embedding(inputs).sum(1))
        time.sleep(random.uniform(*SLEEP))
        return odds


def on_movielens(data, name, words, seeds):
    folder = data / f"movielens-{name}"
    words = folder / "train.csv.gz", "--test", folder / "test.csv.gz", *SETS[name], *words
    return [train(*words, "--seed", seed) for seed in range(seeds)]


def sleeping(workers, mode, seconds):
    """Returns the examples per second, on a log that sleeps alone would last so long on."""
    steps = round(seconds / fmean(SLEEP))
    batch = SLEEPING_BATCH * (workers if mode == "sync" else 1)
    words = "--model", "benchmarks.train_workers:Sleeper", "--batch-size", batch
    with tempfile.TemporaryDirectory() as folder:
        write_click_log(log := Path(folder, "log.csv"), steps * workers * SLEEPING_BATCH, seed=0)
        return train(log, *words, "--workers", workers, "--mode", mode)["examples_per_second"]


def measure(options, workers, mode):
    words = "--workers", workers, "--mode", mode
    runs = {name: on_movielens(options.data, name, words, options.seeds) for name in SETS}
    figures = {f"AUC, {name}": fmean(run["auc"] for run in own) for name, own in runs.items()}
    figures["Examples/s, watch"] = fmean(run["examples_per_second"] for run in runs["watch"])
    figures["Examples/s, sleeping"] = sleeping(workers, mode, options.seconds)
    aucs = {name: [round(run["auc"], 4) for run in own] for name, own in runs.items()}
    print(workers, mode, figures, aucs, runs["watch"][0]["staleness"], flush=True)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workers", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--modes", nargs="+", default=MODES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--picture", type=Path)
    options = parser.parse_args()
    one = measure(options, 1, "warmup")  # With one worker the modes are the same.
    results = {m: {n: measure(options, n, m) for n in options.workers} for m in options.modes}
    rows = [(1, "any", one)]
    rows += [(n, f"`{m}`", results[m][n]) for n in options.workers for m in options.modes]
    print_table(
        ["Workers", "Mode", *one],
        [
            [n, mode, *(f"{x:.4f}" if "AUC" in key else f"{x:,.0f}" for key, x in own.items())]
            for n, mode, own in rows
        ],
    )
    if options.picture:
        by_workers(options.picture, {mode: {1: one} | own for mode, own in results.items()})


if __name__ == "__main__":
    main()
