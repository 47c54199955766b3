"""Measure Shardwell. Each measurement writes JSON, a Markdown table and perhaps a chart.

It needs Linux with `unshare` and `ip`. The peers are installed under PEERS_DIR (by default
~/.cache/shardwell-peers); PYTHON310 and PYTHON311 name their interpreters if none is found.
VALKEY_SERVER names valkey-server or redis-server, if neither is on the path.
CONGESTION=reno gives all systems that TCP congestion control in place of the machine's default.
"""

import argparse
import sys
from pathlib import Path

from benchmarks import charts, compare, jobs
from benchmarks.dlrm import compare as dlrm
from benchmarks.findings import publish
from benchmarks.peers import install

# The module of each, and what it measures.
STUDIES = {
    "stages": ("our_kernels", "where a row-wise Adagrad update spends its time"),
    "bags": ("studies.pooling", "bytes, memory and time of H, pooled on the worker or the shards"),
    "growth": ("studies.scale", "step time with ten times the rows, and ten times the ids"),
    "workers": (
        "studies.scale",
        "2 against 8 workers, cost per step, an estimate for a large cluster",
    ),
    "vmsplice": ("studies.host_tuning", "W, M and dense, with and without zero-copy sends"),
    "pinning": ("studies.host_tuning", "W, M, H and small, with and without a core for each shard"),
    "launch": ("studies.scale", "time until ps.launch(shards=2) returns"),
    "memory": ("studies.footprint", "resident bytes per row"),
    "pause": ("studies.footprint", "the longest push while a table grows to 30 million rows"),
    "stream": ("studies.footprint", "resident memory under endless new ids with a row cap"),
    "durability": ("studies.safety", "each level's cost on W, sustained for a minute"),
    "syncs": ("studies.scale", 'how many pushes of 8 workers share a sync under "fsync"'),
    "recovery": (
        "studies.safety",
        "time from kill -9 of a 1 GB shard to the next acknowledged push",
    ),
    "failover": ("studies.replicas", "the same with a backup, for a killed and a frozen primary"),
    "replicas": (
        "studies.replicas",
        "a step of W and M with two copies of each shard, and with one",
    ),
    "checkpoint": ("studies.safety", "speed and extra memory of saving and restoring"),
    "scaling": ("studies.scaling", "a worker's longest pause, from 2 to 4 shards and back"),
    "scan": ("studies.lifecycle", "speed of scanning 1 GB of rows, on shm, tcp and a checkpoint"),
    "delete": ("studies.lifecycle", "deleting stored rows against pushing as many"),
    "edits": ("studies.lifecycle", "a worker's longest push during an alter, a restore and a drop"),
    "following": ("studies.serving", "a follower's freshness under W, and its cost to the shards"),
    "serving": ("studies.serving", "a pull of 256 ids from a model server, beside Valkey's MGET"),
    "mmap": ("studies.serving", "private memory for 1,000 rows of a mapped table of 2 GB"),
}
# The tuned allocator holds on to freed memory, which would be counted as ours.
_DEFAULT_ALLOCATOR = (
    "launch",
    "memory",
    "pause",
    "stream",
    "recovery",
    "failover",
    "checkpoint",
    "scaling",
    "mmap",
)


def _parse():
    listing = {
        "compare": "Shardwell beside the peers (the default)",
        "dlrm": "a whole DLRM's examples per second, beside TorchRec",
        "all": "every measurement",
    }
    listing |= {name: summary for name, (_, summary) in STUDIES.items()}
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="measurements:\n" + "\n".join(f"  {k:12}{v}" for k, v in listing.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="MEASUREMENT", default=["compare"])
    add("--out", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    add("--quick", action="store_true", help="a tiny size, to check that it runs")
    add("--rounds", type=int, default=3, help="of compare and dlrm; default: %(default)s")
    add("--systems", nargs="+", choices=compare.SYSTEMS, default=compare.SYSTEMS, help="to compare")
    add("--parts", nargs="+", choices=compare.PARTS, default=compare.PARTS, help="of compare")
    add(
        "--transport",
        choices=("shm", "tcp", "grpc"),
        default="tcp",
        help="of the others; default: tcp",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(listing):
        parser.error(f"there is no measurement {min(unknown)!r}; choose from {', '.join(listing)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def _study(name, options):
    if name == "serving":
        install.ensure("redis")  # A job has no network.
    result = jobs.run(
        f"benchmarks.{STUDIES[name][0]}:{name}",
        {"quick": options.quick, "transport": options.transport},
        environment={} if name in _DEFAULT_ALLOCATOR else jobs.TUNED_ALLOCATOR,
    )
    publish(options.out, name, result, options.quick, f"Transport: {options.transport}.\n\n")
    if "chart" in result:
        charts.curves(options.out / f"{name}.png", **result["chart"])


def main():
    options, failed = _parse(), False
    options.out.mkdir(parents=True, exist_ok=True)
    chosen = {key: vars(options)[key] for key in ("systems", "rounds", "quick")}
    for name in ["compare", "dlrm", *STUDIES] if "all" in options.names else options.names:
        try:
            if name == "compare":
                compare.compare(options.out, parts=options.parts, **chosen)
            elif name == "dlrm":
                dlrm.compare(options.out, transport=options.transport, **chosen)
            else:
                _study(name, options)
        except jobs.JobError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
