"""Examples per second of `shardwell train`, beside the same model in one PyTorch process.

    python -m benchmarks.train_speed

PyTorch gets `nn.Embedding(sparse=True)` and `torch.optim.Adagrad`, at the trainer's rates. Its
batches lie ready in memory, with their ids already numbered from 0; the trainer reads and hashes
the file as it goes. The AUC is shown because speed that comes from stale rows can cost quality.
"""

import argparse
import os
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.train_support import print_table, train
from ps.train.data import Dataset, write_click_log
from ps.train.inputs import Inputs
from ps.train.metrics import Scored, measure
from ps.train.model_config import EMBEDDING, LINEAR, MODELS, ModelConfig
from ps.train.models import build


class LocalTables(nn.ModuleDict):
    def __init__(self, config, rows):
        widths = {LINEAR: 1, EMBEDDING: config.dim}
        super().__init__({n: nn.Embedding(rows, widths[n], sparse=True) for n in config.tables})
        for name, table in self.items():
            nn.init.normal_(table.weight, std=config.initial_std * (name == EMBEDDING))

    def forward(self, features):
        return {name: _look_up(self[name], *given[:2]) for name, given in features.items()}


def _look_up(table, ids, offsets):
    if offsets is None:  # Then a plain lookup is the quicker one.
        return table(ids.view(-1))
    return nn.functional.embedding_bag(ids, table.weight, offsets, mode="mean", sparse=True)


def numbered(*sets):
    """The batches with their ids replaced by row numbers, and the number of rows."""
    known = np.unique(np.concatenate([np.unique(each.ids) for one in sets for each in one]))
    renumbered = [
        [replace(each, ids=torch.tensor(known.searchsorted(each.ids.numpy()))) for each in one]
        for one in sets
    ]
    return *renumbered, len(known)


def single_process(config, schema, batches, tests, rows, threads):
    torch.set_num_threads(threads)
    model = build(config, schema)
    model.tables = LocalTables(config, rows)
    dense = [p for name, p in model.named_parameters() if not name.startswith("tables.")]
    groups = [(dense, config.make_optimizer())]
    groups += [
        ([table.weight], config.make_optimizer(name)) for name, table in model.tables.items()
    ]
    optimizer = torch.optim.Adagrad(
        [{"params": params, "lr": rule.lr, "eps": rule.epsilon} for params, rule in groups]
    )
    start = time.perf_counter()
    for inputs in batches:
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(inputs), inputs.labels).backward()
        optimizer.step()
    speed = sum(map(len, batches)) / (time.perf_counter() - start)
    with torch.no_grad():
        evaluation = measure([Scored.of(t.batch, model(t).numpy()) for t in tests])
    return {"examples_per_second": speed, "auc": evaluation.auc}


def compare(options, log, test):
    config = ModelConfig(model=options.model, optimizer="adagrad")
    data = Dataset.open([log])
    ready = numbered(
        [*map(Inputs.of, data.batches(options.batch_size, seed=0))],
        [*map(Inputs.of, Dataset.open([test], schema=data.schema).batches(4096))],
    )
    words = log, "--test", test, "--model", config.model, "--optimizer", config.optimizer
    words += "--batch-size", options.batch_size
    results = {}
    for _ in range(options.rounds):
        for threads in sorted({1, len(os.sched_getaffinity(0))}):
            result = single_process(config, data.schema, *ready, threads)
            results.setdefault(f"PyTorch, threads: {threads}", []).append(result)
        for extra in ("--workers 1", "--workers 1 --prefetch", "--workers 2"):
            results.setdefault(f"`{extra}`", []).append(train(*words, *extra.split()))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--model", choices=MODELS, default="dlrm")
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.sparse.check_sparse_tensor_invariants.disable()  # the default, said aloud
    with tempfile.TemporaryDirectory() as folder:
        log, test = Path(folder, "train.tsv"), Path(folder, "test.tsv")
        write_click_log(log, options.rows, seed=0, format="criteo")
        write_click_log(test, max(options.rows // 10, 1000), seed=1, format="criteo")
        results = compare(options, log, test)

    def median(runs, key):
        return statistics.median(run[key] for run in runs)

    print_table(
        ["Trainer", "Examples per second", "Test AUC"],
        [
            [name, f"{median(runs, 'examples_per_second'):,.0f}", f"{median(runs, 'auc'):.4f}"]
            for name, runs in results.items()
        ],
    )


if __name__ == "__main__":
    main()
