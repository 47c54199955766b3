"""Times this checkout against an earlier commit: `python -m benchmarks.against COMMIT`.

Each source tree runs a cluster of its own, and the two take turns about once a second, so that the
machine's noise falls on both alike. Both run this checkout's benchmarks, through the public API.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import jobs
from benchmarks.findings import table

_ROOT = Path(__file__).resolve().parent.parent
_WORKS = ("W", "small", "dense", "M", "H")


def _parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("commit")
    add("--works", nargs="+", choices=_WORKS, default=_WORKS)
    add("--transports", nargs="+", choices=("shm", "tcp", "grpc"), default=["shm", "tcp"])
    add("--durability", choices=("checkpoint", "log", "fsync"), default="checkpoint")
    add("--workers", type=int, choices=range(1, 9), default=1, help="above 1, for W and small")
    add("--launches", type=int, default=2, help="of each cluster, whose memory differs by chance")
    add("--turns", type=int, default=5, help="for each launch")
    add("--seconds", type=float, default=0.5, help="of a turn")
    add("--quick", action="store_true", help="tiny sizes, to see that it runs")
    return parser.parse_args()


def _check_out(commit):
    """The tree is kept, and with it the kernels that it has compiled."""
    name = subprocess.check_output(["git", "rev-parse", commit], cwd=_ROOT, text=True).strip()
    tree = _ROOT / "build" / "against" / name
    if not (tree / "ps").exists():
        tree.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", name, "ps"], cwd=_ROOT)
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    shutil.copytree(_ROOT / "benchmarks", tree / "benchmarks", dirs_exist_ok=True)
    return tree


@contextlib.contextmanager
def _contestant(tree, options):
    """Yields a function that times one turn of a step under that tree, in milliseconds."""
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.contestant", json.dumps(vars(options))],
        cwd=tree,
        env=os.environ | jobs.ONE_THREAD | jobs.TUNED_ALLOCATOR | {"PYTHONPATH": str(tree)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def turn(case):
            print(json.dumps(case), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield turn


def main():
    options = _parse()
    trees = _check_out(options.commit), _ROOT
    times = {(work, path): [] for work in options.works for path in options.transports}
    for launch in range(options.launches):
        with contextlib.ExitStack() as stack:
            turns = [stack.enter_context(_contestant(tree, options)) for tree in trees]
            for case, pairs in times.items():
                for number in range(-1, options.turns):  # The first turn warms up.
                    order = (0, 1) if (launch + number) % 2 else (1, 0)
                    measured = {side: turns[side](case) for side in order}
                    if number >= 0:
                        pairs.append((measured[0], measured[1]))
    rows = []
    for case, pairs in times.items():
        before, after = (statistics.median(side) for side in zip(*pairs, strict=True))
        ratios = [new / old for old, new in pairs]
        low, ratio, high = statistics.quantiles(ratios) if len(ratios) > 1 else ratios * 3
        spread = f"{ratio:.3f} ({low:.3f} to {high:.3f})"
        rows.append([", ".join(case), f"{before:.4g}", f"{after:.4g}", spread])
    print(table(["Step", f"{options.commit}, ms", "Now, ms", "Ratio (quartiles)"], rows))


if __name__ == "__main__":
    main()
