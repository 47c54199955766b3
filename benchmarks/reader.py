"""Measures the reader on a generated Criteo log: `python -m benchmarks.reader [ROWS]`."""

import gzip
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from ps.train.data import Dataset, write_click_log


def copies(folder, rows):
    """Write one log as TSV, gzipped TSV and Parquet, and yield each path."""
    plain = folder / "log.tsv"
    write_click_log(plain, rows, seed=0, format="criteo")
    yield plain
    with open(plain, "rb") as source, gzip.open(folder / "log.tsv.gz", "wb", 1) as target:
        shutil.copyfileobj(source, target)
    yield folder / "log.tsv.gz"
    names = Dataset.open([plain]).columns
    kinds = {name: pa.string() if name.startswith("c") else pa.int64() for name in names}
    table = pyarrow.csv.read_csv(
        plain,
        pyarrow.csv.ReadOptions(column_names=names),
        pyarrow.csv.ParseOptions(delimiter="\t"),
        pyarrow.csv.ConvertOptions(column_types=kinds),
    )
    pq.write_table(table, folder / "log.parquet")
    yield folder / "log.parquet"


def rate(work, *arguments, **options):
    """Rows for each second of processor time, on all threads."""
    start = time.process_time()
    rows = work(*arguments, **options)
    return f"{rows / (time.process_time() - start):,.0f}"


def epoch(dataset, **how):
    return sum(map(len, dataset.batches(1024, **how)))


def main(rows):
    print("| file | check | in order | first shuffle | later shuffles | one of 4 workers |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder:
        for path in copies(Path(folder), rows):
            dataset = Dataset.open([path])
            passes = [{}, {"seed": 0}, {"seed": 1}, {"seed": 2, "workers": 4}]
            rates = [rate(dataset.count), *(rate(epoch, dataset, **how) for how in passes)]
            print(f"| {path.name} | {' | '.join(rates)} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2_000_000)
