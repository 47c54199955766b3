"""A joined Ray that is told of four GPUs, on a host of its own so that "auto" sees no other."""

import re
import time
from collections import Counter

import psutil
import pytest

from tests.cluster.support import wait_until
from tests.deploy.hosts import Network
from tests.deploy.tools import DEPLOY
from tests.shared import ROOT

pytestmark = pytest.mark.ray

# The GPUs do not exist. So the driver asks Ray for them, and the shards then compute with numpy.
WITHOUT_CUDA = """
import sys
if any(word.endswith("default_worker.py") for word in sys.orig_argv[:3]):
    from ps.cluster.launch_config import LaunchConfig
    LaunchConfig.device = lambda *_: "numpy"
"""

OTHER_JOB = """
import sys, ray, ps
from ray.util.placement_group import placement_group

ray.init(address=sys.argv[1])
ray.get(placement_group([{"GPU": 0.6}] * 4).ready())
try:
    ps.launch(1, ray_address=sys.argv[1], device="cuda", gpus_per_shard=0.5, timeout=100)
except ps.errors.LaunchError as error:
    print(error)
"""

# It launches with a short patience for Ray's head, which also makes orphans end soon.
IMPATIENT = """
import dataclasses, sys
from ps.cluster.launcher import SupervisorProcess, resolve_config

options = {"ray_address": "auto", "replicas": 2, "device": "cuda", "state_dir": sys.argv[1]}
config = dataclasses.replace(resolve_config(options), head_seconds=4)
print(SupervisorProcess(config, None, writes_up_files=True, detached=True).process.pid)
"""

FREE_GPUS = """
import sys, ray
ray.init(address=sys.argv[1])
print(ray.available_resources().get("GPU", 0))
"""
QUIET = "RAY_AUTH_MODE=token RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_USAGE_STATS_ENABLED=0"


class Site:
    def __init__(self, host):
        self.host = host
        (host.home / "sitecustomize.py").write_text(WITHOUT_CUDA)
        self.address = self.ssh(
            f"PYTHONPATH={host.home}:{ROOT} {DEPLOY}/node.sh head -- --num-cpus 2 --num-gpus 4"
        ).stdout.strip()

    def ssh(self, command, **options):
        return self.host.ssh(f"export PYTHONPATH={ROOT}; {command}", **options)

    def shardwell(self, command, config, arguments="", **options):
        (self.host.home / "cluster.yaml").write_text(f"ray_address: auto\n{config}")
        return self.ssh(f"shardwell {command} --config cluster.yaml {arguments}", **options)

    def starts(self, state):
        """For each shard, the card of each of its processes."""
        logs = sorted((self.host.home / state / "logs").glob("shard-*.log"))
        return [re.findall(r"starts on .* with GPU (\d)", log.read_text()) for log in logs]

    def free_gpus(self):
        (self.host.home / "free.py").write_text(FREE_GPUS)
        return float(self.ssh(f"{QUIET} python free.py {self.address}").stdout)

    def supervisor_and_driver(self):
        """The driver is a fork, so it has the same command line, and it is the younger."""
        found = [p for p in self.host.named("python") if "ps.cluster.supervisor" in p.cmdline()]
        return sorted(found, key=lambda process: process.parent() in found)

    def wait_empty(self):
        wait_until(lambda: not self.host.named("ray::Shard", "ray::Keeper", "ray::Coordinat"))
        wait_until(lambda: self.free_gpus() == 4)

    def process(self, name):
        return next(each for each in self.host.processes() if each.name() == name)


@pytest.fixture(scope="module")
def site():
    with Network(1) as network:
        network.build()
        yield Site(*network.hosts)


@pytest.mark.long
def test_shards_spread_over_the_cards_and_stay_there(site):
    site.shardwell("up", "device: cuda\ngpus_per_shard: 0.25", "--shards 2 --state-dir spread")
    site.ssh("shardwell scale --shards 3 --state-dir spread")
    assert len({card for (card,) in site.starts("spread")}) == 3
    site.process("ray::Shard").kill()
    wait_until(lambda: sum(map(len, site.starts("spread"))) == 4)
    assert [len(set(cards)) for cards in site.starts("spread")] == [1, 1, 1]
    site.ssh("shardwell down --no-save --state-dir spread")


@pytest.mark.long
def test_shares_that_add_up_but_fit_no_card_are_refused(site):
    config = "device: cuda\ngpus_per_shard: 0.7\ntimeout: 100"
    refusal = site.shardwell("run", config, "--shards 5 true", code=1).stderr
    assert "room for 4 of 5 new shards" in refusal and "0.3 GPU left on any one card" in refusal


@pytest.mark.long
def test_shards_leave_whole_cards_to_the_workers(site):
    flags = "--shards 4 --state-dir beside --workers 2 --gpus-per-worker 1"
    done = site.shardwell("run", "device: cuda", f"{flags} printenv CUDA_VISIBLE_DEVICES")
    (workers,) = {line.split()[1] for line in done.stdout.splitlines()}
    shards = [card for (card,) in site.starts("beside")]
    assert sorted(shards + workers.split(",") * 2) == sorted("0123" * 2)


@pytest.mark.long
def test_cards_that_another_job_has_split_up_are_no_reason_to_wait(site):
    (site.host.home / "other.py").write_text(OTHER_JOB)
    done = site.ssh(f"{QUIET} python other.py {site.address}")
    assert f"Ray does not grant 0.5 GPU on {site.host.ip}" in done.stdout


@pytest.mark.long
def test_a_new_driver_adopts_the_copies_and_their_cards(site):
    site.shardwell("up", "device: cuda", "--shards 2 --replicas 2 --state-dir adopted")
    assert sorted(card for (card,) in site.starts("adopted")) == list("0123")
    copies = set(site.host.named("ray::Shard"))
    site.supervisor_and_driver()[1].kill()
    log = site.host.home / "adopted/logs/supervisor.log"
    wait_until(lambda: "a new driver has taken over" in log.read_text())
    assert set(site.host.named("ray::Shard")) == copies
    site.ssh("shardwell scale --shards 1 --state-dir adopted")
    wait_until(lambda: site.free_gpus() == 2)
    site.ssh("shardwell scale --shards 2 --state-dir adopted")
    site.ssh("shardwell down --no-save --state-dir adopted")
    site.wait_empty()


@pytest.mark.long
def test_orphans_end_themselves(site):
    (site.host.home / "impatient.py").write_text(IMPATIENT)
    site.ssh("python impatient.py orphaned")
    time.sleep(10)  # This is longer than orphans would wait.
    assert len(site.host.named("ray::Shard")) == 2
    processes = site.supervisor_and_driver()
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            end(process)
    time.sleep(2)
    assert len(site.host.named("ray::Shard")) == 2
    site.wait_empty()


@pytest.mark.long
def test_an_interrupted_launch_leaves_no_copies(site):
    up = "shardwell up --ray-address auto --replicas 2 --device cuda --state-dir interrupted"
    log = "interrupted/logs/shard-0.log"
    site.ssh(f"{up} & until [ -e {log} ]; do sleep 0.05; done; kill -9 $!")
    wait_until(lambda: not site.supervisor_and_driver())
    site.wait_empty()


def test_a_head_that_does_not_answer_is_given_up_at_the_timeout(site):
    head = site.process("gcs_server")
    head.suspend()
    try:
        refusal = site.shardwell("run", "timeout: 2", "true", code=1, timeout=50).stderr
    finally:
        head.resume()
    assert f"the Ray at {site.address} did not answer within 2 s" in refusal


@pytest.mark.long
def test_shards_of_a_lost_host_spread_over_the_cards_that_are_left():
    with Network(2) as network:
        network.build()
        head, other = network.hosts
        site = Site(head)
        token = (head.home / ".ray/auth_token").read_text()
        node = f"RAY_AUTH_TOKEN={token} PYTHONPATH={head.home}:{ROOT} {DEPLOY}/node.sh"
        other.ssh(f"{node} join {site.address} -- --num-cpus 2 --num-gpus 2")
        site.shardwell("up", "device: cuda\ngpus_per_shard: 0.5", "--nodes 2 --state-dir lost")

        def cards():
            shards = head.shardwell("status --state-dir lost --json")["shards"]
            serving = [each for each in shards if each["state"] == "serving"]
            hosts = [each["address"].partition(":")[0] for each in serving]
            return Counter(zip(hosts, (each[-1] for each in site.starts("lost")), strict=False))

        for shards in (6, 2, 6):  # The cards of removed shards must become free again.
            site.ssh(f"shardwell scale --shards {shards} --state-dir lost")
        assert list(cards().values()) == [1] * 6
        other.kill()
        wait_until(lambda: sum(n for (host, _), n in cards().items() if host == head.ip) == 6, 150)
        assert sorted(cards().values()) == [1, 1, 2, 2]
