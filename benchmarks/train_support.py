"""Runs the real `shardwell train` for the trainer's benchmarks."""

import json
import subprocess
import sys
import time


def train(*words):
    """Its figures, with the whole command's time as "seconds"."""
    command = [sys.executable, "-m", "ps", "train", *map(str, words), "--json"]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return {**json.loads(done.stdout.splitlines()[-1]), "seconds": time.perf_counter() - start}


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
