"""Test AUC and the rows' bytes of one DeepFM, served in float32, bfloat16 and int8.

python -m benchmarks.train_served TRAIN TEST
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch

import ps
from benchmarks.train_support import print_table, train
from ps.train.data import Dataset, ReadOptions
from ps.train.inputs import Inputs
from ps.train.metrics import SCORING_ROWS, Scored, measure
from ps.train.model_folder import RunState
from ps.train.models import build

DTYPES = ("float32", "bfloat16", "int8")


def served(folder, test, dtype):
    """The AUC of a trainer's model when it is bound to a server, and its tables' bytes there."""
    state = RunState.read(Path(folder))
    data = Dataset.open([str(test)], ReadOptions(), state.schema)
    with ps.serve(folder, dtype=dtype) as server, ps.connect(server.address) as client:
        model = ps.torch.bind(client, build(state.model_config, state.schema))
        with torch.no_grad():
            scored = [
                Scored.of(batch, model(Inputs.of(batch)).numpy())
                for batch in data.batches(SCORING_ROWS)
            ]
        held = client.status()["parameters"].values()
    return measure(scored).auc, sum(one["bytes"] for one in held if one["kind"] == "table")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--dims", type=int, nargs="+", default=[16, 64])
    options = parser.parse_args()
    table = []
    for dim in options.dims:
        runs = []
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as folder:
                train(options.train, "--epochs", 2, "--dim", dim, "--seed", seed, "--out", folder)
                runs.append({dtype: served(folder, options.test, dtype) for dtype in DTYPES})
        for dtype in DTYPES:
            auc = statistics.mean(run[dtype][0] for run in runs)
            loss = max(run["float32"][0] - run[dtype][0] for run in runs)
            table.append([dim, dtype, f"{auc:.5f}", f"{loss:.5f}", f"{runs[0][dtype][1]:,}"])
    print_table(["Width", "Rows", "Mean test AUC", "Largest loss", "Tables, bytes"], table)


if __name__ == "__main__":
    main()
