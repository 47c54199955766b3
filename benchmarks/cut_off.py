"""Times a failover from a primary whose host is cut off: `python -m benchmarks.cut_off`.

It needs root, because it runs on the three network namespaces of the tests of `deploy/`.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import ps
from benchmarks.findings import publish
from benchmarks.ours import fill_table
from benchmarks.studies import probes
from benchmarks.studies.replicas import ROUNDS, pause_findings, time_failovers
from benchmarks.workload import WIDTH, Workload
from tests.deploy.replicated import TOKEN, site_of
from tests.deploy.tools import call, tool


def cut_off(primary):
    """The worker runs in the namespace of the bridge, which it takes the host's port off."""
    port = f"port{primary['node'].removeprefix('host-')}"
    call(tool("ip"), "link", "set", port, "nomaster")
    return lambda: call(tool("ip"), "link", "set", port, "master", "bridge0")


def work_on(address, quick, out):
    work = Workload.generate(quick)
    with ps.connect(address, token=TOKEN) as client:
        fill_table(client, "table", np.arange(work.rows), WIDTH)
        size = probes.total(client, "bytes") / 1e9
        pauses, _ = time_failovers(client, work, cut_off, 1 if quick else ROUNDS)
    name = f"Cut to the next acknowledged push, a shard of {size:.2f} GB"
    out.mkdir(parents=True, exist_ok=True)
    publish(out, "cut-off", {"findings": pause_findings(name, pauses, 3, 3)}, quick)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--quick", action="store_true", help="a tiny size, to check that it runs")
    parser.add_argument("--address", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.address:
        work_on(options.address, options.quick, options.out)
        return
    with site_of(3) as site:
        site.up("--shards", 1, "--replicas", 2)
        site.shardwell(f"drain {site.hosts[0].ip}")  # No failover can do without the coordinator.
        worker = (sys.executable, "-m", "benchmarks.cut_off", *sys.argv[1:])
        print(site.network.run(*worker, "--address", site.address, timeout=900).stdout)


if __name__ == "__main__":
    main()
