"""Test AUC and table memory of DeepFM with rows stored as bfloat16 and as float32.

python -m benchmarks.train_bfloat16 TRAIN TEST
"""

import argparse
import statistics

from benchmarks.train_support import print_table, train


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--optimizers", nargs="+", default=["adagrad", "rowwise-adagrad"])
    options = parser.parse_args()
    table = []
    for optimizer in options.optimizers:
        for dtype in ("float32", "bfloat16"):
            words = options.train, "--test", options.test, "--epochs", options.epochs
            words += "--optimizer", optimizer, "--dtype", dtype
            runs = [train(*words, "--seed", seed) for seed in range(options.seeds)]
            aucs = [run["auc"] for run in runs]
            auc = f"{statistics.mean(aucs):.4f} ({min(aucs):.4f}-{max(aucs):.4f})"
            table.append([optimizer, dtype, auc, f"{runs[0]['table_bytes']:,}"])
    print_table(["Optimizer", "Rows", "Test AUC: mean (range)", "Tables, bytes"], table)


if __name__ == "__main__":
    main()
