"""Hosts that die, are cut off or are drained, while training goes on to the same bits."""

import json
import time

import pytest

from tests.cluster.support import last_json, wait_until
from tests.deploy.replicated import site_of
from tests.deploy.tools import DEPLOY

pytestmark = [pytest.mark.ray, pytest.mark.long, pytest.mark.timeout(600)]
FLAGS = ("--shards", 3, "--replicas", 2)
PAST_RAYS_PATIENCE = 30


@pytest.fixture
def site():
    with site_of(3) as site:
        yield site


def pids(status, but):
    copies = (copy for shard in status["shards"] for copy in shard["replicas"])
    return {(copy["node"], copy["pid"]) for copy in copies if copy["node"] != but.name}


def test_a_host_is_killed_and_its_folder_deleted(site):
    head, second, third = site.hosts
    site.up("--shards", 2, "--replicas", 2)
    with site.training():
        status = site.wait_level(on=site.hosts)
        assert status["mirrors"] == {"wanted": 3, "current": 3}
        for host in site.hosts:
            folders = [
                copy["folder"].rpartition("/")[2]
                for shard in status["shards"]
                for copy in shard["replicas"]
                if copy["node"] == host.name
            ]
            assert sorted(folders) == sorted(path.name for path in host.disk.glob("*/shard-*"))
        victim, other = (
            (second, third) if status["shards"][0]["node"] == second.name else (third, second)
        )
        assert status["shards"][0]["node"] == victim.name
        victim.kill()
        victim.wipe()
        site.trains()
        assert site.status()["shards"][0]["failovers"] == 1
        site.wait_level(on=[head, other])


def test_a_host_is_cut_off_and_returns(site):
    head, second, third = site.hosts
    site.up(*FLAGS)
    with site.training():
        assert [host["primaries"] for host in site.status()["hosts"]] == [1, 1, 1]
        ids = site.ids()
        second.cut_off()
        site.trains()
        second.reconnect()
        site.wait_level(on=site.hosts)
        assert site.ids() == ids  # Ray has noticed nothing.

        third.cut_off()
        site.trains()
        site.wait_level(on=[head, second])
        wait_until(lambda: third.ip not in site.ids(), pause=0.3)
        third.reconnect()
        site.wait_hosts(site.hosts, without=[ids[third.ip]])
        wait_until(lambda: not list(third.disk.glob("state/shard-*")))

        second.kill()  # The host that has rejoined must take its copies.
        second.wipe()
        site.wait_level(on=[head, third])
        second.boot()
        assert "already up" in site.script("up").stderr
        site.wait_hosts(site.hosts, without=[ids[second.ip]])
    saved = site.down()["checkpoint"]
    assert (head.disk / "state/checkpoints" / saved.rpartition("/")[2]).is_dir()


def test_the_head_is_cut_off_and_returns(site):
    head, *others = site.hosts
    site.up(*FLAGS)
    with site.training():
        ids = site.ids()
        for seconds, lost in (3, []), (PAST_RAYS_PATIENCE, [ids[host.ip] for host in others]):
            head.cut_off()
            time.sleep(seconds)
            head.reconnect()
            site.wait_hosts(site.hosts, without=lost)
            site.wait_level(on=site.hosts)
            site.trains()
    site.down()


def test_the_head_is_killed_and_its_folder_deleted(site):
    """First another host becomes the head. Then that one is replaced by an empty one."""
    head, second, third = site.hosts
    site.up(*FLAGS, "--durability", "fsync")
    with site.training():
        head.kill()
        head.wipe()
        site.hosts = [second, third]
        site.up()
        site.wait_level(on=site.hosts)
        site.trains()

        head.boot()
        site.hosts = [second, third, head]
        site.script("up")
        site.wait_hosts(site.hosts)
        second.kill()
        second.wipe()
        second.boot()
        assert "resumes the cluster that" in site.up().stderr
        status = site.wait_level(on=site.hosts)
        assert (len(status["shards"]), status["replicas"], status["durability"]) == (3, 2, "fsync")
    site.down()


def test_of_two_hosts_one_resumes_only_if_the_other_is_declared_lost():
    with site_of(2) as site:
        site.up("--replicas", 2)
        with site.training():
            site.hosts.pop(0).kill()
            assert "lost_hosts=1" in site.script("up", code=1).stderr
            wait_until(lambda: not site.actors())
            site.up("--lost-hosts", 1)
            assert "shard 0 has 1 of 2 copies" in site.shardwell("status --check", code=1).stderr
        site.down()


def test_training_carries_on_through_restarts_of_rays_head(site):
    head = site.hosts[0]
    metrics = last_json(site.up(*FLAGS))["metrics_address"]
    node = DEPLOY / "node.sh"

    def stop_and_start():
        head.ssh(f"{node} stop")
        head.ssh(f"{node} head")

    def crash():
        (gcs,) = head.named("gcs_server")
        gcs.kill()

    with site.training():
        before = pids(site.wait_level(on=site.hosts), but=head)
        for restart in stop_and_start, crash:
            old = site.ids()[head.ip]
            restart()
            site.wait_hosts(site.hosts, without=[old])
            site.trains()
            assert before <= pids(site.wait_level(on=site.hosts), but=head)
        assert site.status()["restarts"] == 2
        # Ray must still restart an actor of the first driver's.
        (keeper,) = site.hosts[1].named("ray::Keeper")
        keeper.kill()
        wait_until(lambda: set(site.hosts[1].named("ray::Keeper")) - {keeper})
        site.wait_hosts(site.hosts)
        assert json.loads(site.shardwell("status --json").stdout)["address"] == site.address
        assert (
            "401"
            in head.ssh(
                f"python -c 'import urllib.request as r; r.urlopen(\"http://{metrics}\")'", code=1
            ).stderr
        )
    site.shardwell("down")
    wait_until(lambda: not site.actors(), 30)


def test_the_head_reboots_and_a_launch_ends_what_the_dead_cluster_left(site):
    head, second, third = site.hosts
    site.up(*FLAGS)
    with site.training():
        token = head.ssh(f"{DEPLOY}/node.sh token").stdout.strip()
        up = f"RAY_AUTH_TOKEN={token} shardwell up --ray-address auto --state-dir {site.state}"
        refusal = second.ssh(up, code=2)
        assert f"launched on {head.ip}" in refusal.stderr
        site.trains()
        old = site.actors()
        for host in head, third:
            host.kill()
        head.boot()
        site.hosts = [head, second]  # The stored state of Ray's head still lists the third.
        site.up()
        assert not old & site.actors() and sorted(site.ids()) == [head.ip, second.ip]
        site.wait_level(on=site.hosts)
    site.down()


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_host_is_drained_and_then_lost(site, replicas):
    head, second, third = site.hosts
    if replicas == 1:
        site.state = site.network.folder / "state"  # The hosts all see this one.
    site.up("--shards", 3, "--replicas", replicas)
    with site.training():
        assert "has no node 'nowhere'" in site.shardwell("drain nowhere", code=2).stderr
        drained = last_json(site.shardwell(f"drain {second.name} --json"))
        assert (drained["node"], drained["short"]) == (second.ip, [])
        site.wait_level(on=[head, third], seconds=5)
        wait_until(lambda: not second.named("ray::Shard"), 10)
        assert "drained" in site.shardwell("status --check").stdout
        site.shardwell(f"drain {second.ip} --undo")
        site.shardwell(f"drain {third.ip}")
        status = site.wait_level(on=[head, second], seconds=5)
        assert [shard["failovers"] for shard in status["shards"]] == [0, 0, 0]
        third.kill()
        site.hosts.pop()
    site.down()
