"""Runs the deterministic simulator: `python -m tests.simulator --seed N`, or `--seeds A:B`."""

import argparse
import gc
import sys
from collections import Counter

from tests.simulator.simulation import simulate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--seed", type=int, help="run one seed, and print every event")
    choice.add_argument("--seeds", metavar="A:B", help="run the seeds from A up to B")
    parser.add_argument("--replicas", action="store_true", help="run replicas on several hosts")
    options = parser.parse_args()
    if options.seeds is None:
        simulate(options.seed, verbose=True, replicas=options.replicas)
        print(f"seed {options.seed} passed")
        return 0
    seeds, failed, events = range(*map(int, options.seeds.split(":"))), 0, Counter()
    gc.freeze()  # Otherwise the collector spends a tenth of the time on imported modules.
    gc.set_threshold(50_000)
    for seed in seeds:
        try:
            events += simulate(seed, replicas=options.replicas).events
        except Exception as error:
            failed += 1
            reason = str(error).partition("\n")[0]
            print(f"seed {seed} failed: {type(error).__name__}: {reason}", flush=True)
    print(", ".join(f"{event}: {count}" for event, count in sorted(events.items())))
    print(f"{len(seeds) - failed} of {len(seeds)} seeds passed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
