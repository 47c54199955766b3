"""How a shard finds the memory and the cores that it may use, also inside a cgroup."""

import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ps.node import cgroups, machine

GIB = 1 << 30
V1_UNLIMITED = 9223372036854771712
V2 = "30 24 0:26 {root} {top} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """\
36 27 0:32 / {top} rw - tmpfs tmpfs rw,mode=755
37 36 0:33 / {top}/cpuset rw - cgroup cgroup rw,cpuset
38 36 0:34 {root} {top}/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct
39 36 0:35 {root} {top}/memory rw - cgroup cgroup rw,memory
40 36 0:36 / {top}/unified rw - cgroup2 cgroup2 rw"""


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Puts this process in a group of a made-up hierarchy, on a machine of 64 GiB and 64 cores."""
    memory = psutil.virtual_memory()._replace(total=64 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)

    def enter(mounts, group, files, root="/"):
        top = tmp_path / "sys fs"
        lines = [f"0::{group}"]
        if mounts == V1:
            lines = [f"4:memory:{group}", "3:cpuset:/", f"2:cpu,cpuacct:{group}", "0::/"]
        (tmp_path / "cgroup").write_text("\n".join(lines))
        (tmp_path / "mountinfo").write_text(mounts.format(root=root, top=rf"{tmp_path}/sys\040fs"))
        for name, value in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{value}\n")

    return enter


# The mounts, the process's group, the files, and the group at the top of the mounts.
HIERARCHIES = {
    "a container": (V2, "/", {"memory.max": 5 * GIB, "cpu.max": "450000 100000"}),
    "a systemd slice": (
        V2,
        "/ml.slice/ps.service",
        {
            "ml.slice/memory.max": 5 * GIB,
            "ml.slice/cpu.max": "400000 100000",
            "ml.slice/ps.service/memory.max": "max",
            "ml.slice/ps.service/cpu.max": "max 100000",
            "other.slice/memory.max": GIB,
        },
    ),
    "MemoryHigh": (
        V2,
        "/a:b",
        {"a:b/memory.high": 5 * GIB, "a:b/memory.max": 9 * GIB, "a:b/cpu.max": "4000 1000"},
    ),
    "Slurm on version 1": (
        V1,
        "/slurm/job_7/step_0",
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/slurm/job_7/memory.limit_in_bytes": 5 * GIB,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": 10 * GIB,
            "cpu,cpuacct/slurm/cpu.cfs_quota_us": 200_000,
            "cpu,cpuacct/slurm/cpu.cfs_period_us": 50_000,
            "cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/slurm/job_7/cpu.cfs_period_us": 100_000,
        },
    ),
    "a version 1 container whose pod has the limit": (
        V1,
        "/pod/container",
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {5 * GIB}\nrss 0",
            "cpu,cpuacct/cpu.cfs_quota_us": 400_000,
            "cpu,cpuacct/cpu.cfs_period_us": 100_000,
        },
        "/pod/container",
    ),
}


@pytest.mark.parametrize("name", HIERARCHIES)
def test_the_tightest_cgroup_limits_memory_and_threads(enter, name):
    enter(*HIERARCHIES[name])
    assert min(machine.memory_pools().values()) == 4 * GIB
    assert machine.spare_threads(1) == 2


@pytest.mark.parametrize("mounts", ["", V1, V2], ids=["none", "v1", "v2"])
def test_without_limits_the_machine_is_the_only_pool(enter, mounts):
    enter(mounts, "/a", {"a/memory.max": "max", "memory/a/memory.limit_in_bytes": V1_UNLIMITED})
    assert list(machine.memory_pools().values()) == [int(0.8 * 64 * GIB)]
    assert machine.spare_threads(15) == 4


def test_processes_have_in_common_only_the_pools_above_both(enter):
    files = {"job/memory.max": 10 * GIB, "job/a/memory.max": 5 * GIB, "job/b/memory.max": 5 * GIB}
    enter(V2, "/job/a", files)
    first = machine.memory_pools()
    enter(V2, "/job/b", files)
    common = first.keys() & machine.memory_pools().keys()
    assert sorted(first[pool] for pool in common) == [8 * GIB, int(0.8 * 64 * GIB)]


@pytest.mark.parametrize(
    ("allowed", "shards", "expected"),
    [
        ({4, 9}, 2, [4, 9]),
        ({4, 9}, 5, [4, 9, 4, 9, 4]),
        ({0, 1, 2}, 2, [None, None]),
        ({3}, 2, [None, None]),
    ],
)
def test_shards_are_pinned_only_where_no_core_is_spare(monkeypatch, allowed, shards, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed)
    assert [machine.core_to_pin(place, shards) for place in range(shards)] == expected
    assert machine.core_to_pin(None, shards) is None


def test_serving_on_a_core_affects_the_calling_thread_alone():
    def scheduling():
        return os.sched_getaffinity(0), os.sched_getscheduler(0)

    before, core = scheduling(), max(os.sched_getaffinity(0))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(machine.pin_thread, core).result()
        assert thread.submit(scheduling).result() == ({core}, os.SCHED_BATCH)
    assert scheduling() == before
