"""Time and workers' memory of `shardwell train` on 500,000 and 5 million generated Criteo rows.

python -m benchmarks.train_scaling
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.train_support import print_table, train
from ps.train.data import write_click_log


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[500_000, 5_000_000])
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=1024)
    options = parser.parse_args()
    results = []
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "clicks.tsv")
            write_click_log(log, rows, seed=0, format="criteo")
            pace = "--workers", options.workers, "--batch-size", options.batch_size
            result = train(log, "--model", "dlrm", *pace)
        steps = result["examples"] / result["examples_per_second"]
        results.append((result["seconds"], steps, result["worker_peak_bytes"] / 2**20))
    figures = zip(options.rows, results, strict=True)
    table = [[f"{rows:,}", *(f"{x:,.1f}" for x in each)] for rows, each in figures]
    table.append(["ratio", *(f"{b / a:.2f}" for a, b in zip(*results, strict=True))])
    print_table(["Rows", "Whole command, s", "Steps alone, s", "A worker's peak, MiB"], table)


if __name__ == "__main__":
    main()
