"""Real multi-node Ray, brought up over real ssh by the scripts of deploy/."""

import contextlib
import json
import os
import sys
import time
import zipfile
from collections import Counter

import pytest

from tests.cluster import counter
from tests.cluster.support import last_json, started, wait_until
from tests.deploy.hosts import Network
from tests.deploy.tools import DEPLOY, call

pytestmark = pytest.mark.ray

READ_COUNTS = """
import sys, ps
with ps.connect(sys.argv[1]) as client:
    print(*set(client.pull("counts", list(range(500))).ravel().tolist()))
"""


def place_of(shard):
    return shard["address"].partition(":")[0]


class Site:
    """Three hosts with a cluster on them, as their operator sees it."""

    def __init__(self, network):
        self.network = network
        self.hosts = network.hosts
        self.state = network.folder / "state"
        self.list = network.folder / "hosts"
        head, second, third = (host.ip for host in self.hosts)
        self.list.write_text(f"# the head first\n{head}\n\n{second} {second}\r\n{third} # last")

    def script(self, verb, *flags, **options):
        return self.network.run(DEPLOY / "hosts.sh", verb, self.list, self.state, *flags, **options)

    def status(self):
        return self.hosts[0].shardwell(f"status --state-dir {self.state} --json")

    def places(self):
        return [place_of(shard) for shard in self.status()["shards"]]

    def wait_for_training(self, without):
        def moved():
            shards = self.status()["shards"]
            return all(each["state"] == "serving" and place_of(each) != without for each in shards)

        def step():
            return self.status()["parameters"]["counts"]["step"]

        wait_until(moved, 120)
        before = step()
        wait_until(lambda: step() > before + 10)


@pytest.fixture
def site():
    with Network(3) as network:
        network.build()
        yield Site(network)


@pytest.mark.timeout(600)
def test_no_push_is_lost_with_a_host_killed_or_cut_off(site):
    head, second, third = site.hosts
    flags = ["--shards", 3, "--durability", "fsync", "--json"]
    address = last_json(site.script("up", *flags))["address"]
    assert address.startswith(f"{head.ip}:")
    assert sorted(site.places()) == [host.ip for host in site.hosts]
    token = (site.state / "up.token").read_text()
    ray_token = (head.home / ".ray/auth_token").read_text()
    lines = [line for host in site.hosts for line in host.command_lines()]
    assert sum("gcs-address" in line for line in lines) >= 3
    assert not any(secret in line for secret in (token, ray_token) for line in lines)
    variables = os.environ | {"SHARDWELL_TOKEN": token}

    with contextlib.ExitStack() as stack:
        command = (*site.network.inside, sys.executable, counter.__file__, address)
        workers = [stack.enter_context(started(*command, env=variables)) for _ in range(2)]
        assert [worker.stdout.readline() for worker in workers] == ["pushing\n"] * 2

        third.cut_off()  # too briefly for Ray to give it up
        time.sleep(2)
        third.reconnect()
        site.wait_for_training(without=None)

        second.cut_off()
        site.wait_for_training(without=second.ip)
        assert site.places() == [third.ip, third.ip, head.ip]
        second.reconnect()  # perhaps with its old shard still alive
        site.wait_for_training(without=second.ip)

        third.kill()
        site.wait_for_training(without=third.ip)
        third.boot()
        wait_until(lambda: second.ip in [host["address"] for host in site.status()["hosts"]])
        assert "already up" in site.script("up", *flags).stderr
        wait_until(lambda: len(site.status()["hosts"]) == 3)
        head.shardwell(f"scale --shards 5 --state-dir {site.state} --json")
        assert Counter(site.places()) == {head.ip: 3, second.ip: 1, third.ip: 1}
        site.wait_for_training(without=None)
        total = sum(int(worker.communicate(timeout=150)[0]) for worker in workers)

    read = call(*site.network.inside, sys.executable, "-c", READ_COUNTS, address, env=variables)
    assert read.stdout.split() == [f"{total}.0"]
    assert all(shard["lost_pushes"] == 0 for shard in site.status()["shards"])

    echo = "'echo $RANK $LOCAL_RANK $MASTER_ADDR $HOME'"
    run = f"shardwell run --ray-address auto --workers 4 -- bash -c {echo}"
    seen = sorted(line.split()[1:] for line in head.ssh(run).stdout.splitlines())
    assert seen == [
        [str(rank), str(local), second.ip, str(host.home)]
        for rank, (local, host) in enumerate([(0, second), (1, second), (0, third), (0, head)])
    ]

    saved = json.loads(site.script("down", "--json").stdout)["checkpoint"]
    assert saved.startswith(f"{site.state}/checkpoints/") and os.listdir(saved)
    wait_until(lambda: all(host.names() == ["sshd"] for host in site.hosts), 30)
    site.script("down")
    assert [host.strays() for host in site.hosts] == [0, 0, 0]


@pytest.mark.long
def test_gpus_are_reserved_and_failures_leave_a_joined_ray_as_it_was():
    """Ray is told of two GPUs that do not exist, which is enough to see what is asked of it."""
    with Network(1) as network:
        network.build()
        (host,) = network.hosts
        node = DEPLOY / "node.sh"
        address = host.ssh(f"{node} head -- --num-cpus 2 --num-gpus 2").stdout.strip()
        assert host.ssh(f"{node} head -- --num-cpus 2 --num-gpus 2").stdout.strip() == address
        assert "other options" in host.ssh(f"{node} head", code=1).stderr
        run = f"shardwell run --ray-address {address}"

        refused = host.ssh(f"RAY_AUTH_TOKEN=wrong {run} true", code=1)
        assert "needs its own token" in refused.stderr
        hidden = host.ssh(f"{run} --shards 3 --device cuda true", code=1)
        assert "CuPy" in hidden.stderr or "GPU" in hidden.stderr
        assert "room for" not in hidden.stderr  # they fit, and then find no card

        gpus = f"{run} --gpus-per-worker 1 --workers"
        seen = host.ssh(f"{gpus} 2 printenv CUDA_VISIBLE_DEVICES").stdout
        assert sorted(seen.splitlines()) == ["[0] 0,1", "[1] 0,1"]
        assert "room for 2 of 3 new workers" in host.ssh(f"{gpus} 3 true", code=1).stderr

        (host.home / "cluster.yaml").write_text("cpus_per_shard: 2\nstate_dir: state")
        host.shardwell(f"up --ray-address {address} --config cluster.yaml --json")
        scaled = host.ssh("shardwell scale --shards 2 --state-dir state", code=1)
        assert f"needs 2 CPU, but {host.ip} has 0 CPU left" in scaled.stderr
        status = host.shardwell("status --state-dir state --json")
        assert [shard["state"] for shard in status["shards"]] == ["serving"]
        host.ssh("shardwell down --state-dir state")

        wait_until(
            lambda: not {"ray::Shard", "ray::Coordinator", "ray::Runner"} & set(host.names())
        )
        assert "raylet" in host.names()
        ended = host.ssh(f"{node} wait & {node} stop; wait $!", code=1)
        assert "Ray has ended" in ended.stderr
        wait_until(lambda: host.names() == ["sshd"], 30)


def test_a_wheel_is_installed_once_and_a_lost_host_is_named(tmp_path):
    """The wheel has no dependencies, since the hosts can fetch none. So Ray is then missing."""
    wheel = tmp_path / "tiny-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "")
        archive.writestr(
            "tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1"
        )
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    with Network(1) as network:
        network.build()
        (host,) = network.hosts
        (tmp_path / "hosts").write_text(host.ip)
        script = ["env", "-u", "SHARDWELL_BIN", DEPLOY / "hosts.sh"]
        place = [tmp_path / "hosts", tmp_path / "state"]
        installed = []
        for _ in range(2):
            done = network.run(*script, "up", *place, "--wheel", wheel, code=1)
            assert "ray is not installed" in done.stderr
            (module,) = host.home.glob(".shardwell/venv/lib/*/site-packages/tiny.py")
            installed.append(module.stat().st_mtime_ns)
        assert installed[0] == installed[1]
        host.kill()
        assert f"cannot reach {host.ip}" in network.run(*script, "down", *place, code=1).stderr
