"""Operating a cluster with replicas on hosts that share no folder."""

import json
import sys
from pathlib import Path

import pytest

from tests.cluster.support import wait_until
from tests.deploy.replicated import TOKEN, site_of
from tests.deploy.tools import DEPLOY

pytestmark = [pytest.mark.ray, pytest.mark.long, pytest.mark.timeout(600)]

# It prints why its push was not taken.
REFUSED = """
import sys, numpy as np, ps

with ps.connect(sys.argv[1], timeout=5) as client:
    client.pull("w")
    try:
        client.push({"w": np.ones((40, 16), np.float32)})
    except ps.UnavailableError as error:
        print(error)
"""

# Rank 0 prints the nodes of each shard's copies, and the state folder.
PLACES = """
import json, ps

with ps.connect() as client:
    status = client.status()
    nodes = [[copy["node"] for copy in shard["replicas"]] for shard in status["shards"]]
    if client.rank == 0:
        print(json.dumps([nodes, status["state_dir"]]))
"""


def test_the_hosts_folders_are_relaunched_with_other_numbers_of_replicas():
    with site_of(3) as site:
        site.up("--shards", 2)
        with site.training():
            for replicas in 3, 1, 1, 2:
                site.shardwell("down --no-save")
                site.up("--replicas", replicas)
                assert site.wait_level(on=site.hosts)["replicas"] == replicas
                site.trains()
                wait_until(lambda count=2 * replicas: len(site.folders()) == count)
        site.down()


def test_saving_restoring_and_scaling_need_no_shared_folder():
    with site_of(3) as site:
        head, second, third = site.hosts
        site.up("--shards", 2, "--replicas", 2)
        with site.training():
            saved = site.state / "checkpoints/first"
            site.shardwell(f"checkpoint save {saved}")
            site.shardwell(f"restore {saved} --namespace again")
            restored = site.status()["namespaces"]["again"]["parameters"]["items"]["rows"]
            for shards in 3, 2:
                site.shardwell(f"scale --shards {shards}")
                assert len(site.wait_level(on=site.hosts)["shards"]) == shards
                wait_until(lambda count=2 * shards: len(site.folders()) == count)
            second.kill()
            status = site.wait_level(on=[head, third])
            assert status["namespaces"]["again"]["parameters"]["items"]["rows"] == restored > 0


def test_below_min_replicas_writes_wait_until_a_host_is_back():
    with site_of(2) as site:
        second = site.hosts[1]
        site.up("--replicas", 2, "--min-replicas", 2)
        with site.training():
            assert "would leave 1 nodes" in site.shardwell(f"drain {second.ip}", code=2).stderr
            second.kill()
            second.wipe()
            wait_until(lambda: site.status()["shards"][0]["copies"] == 1, pause=0.3)
            wait_until(lambda: site.status()["shards"][0]["state"] == "serving", pause=0.3)
            assert "refuses writes" in site.shardwell("status --check", code=1).stderr
            command = (sys.executable, "-c", REFUSED, site.address)
            done = site.network.run(*command, env={"SHARDWELL_TOKEN": TOKEN})
            assert "1 of the 2 copies that min_replicas asks for" in done.stdout
            second.boot()
            site.script("up")
        site.down()


def test_a_run_puts_its_copies_on_different_hosts_and_leaves_nothing():
    with site_of(2) as site:
        head, second = site.hosts
        head.ssh(f"{DEPLOY}/node.sh head")
        token = head.ssh(f"{DEPLOY}/node.sh token").stdout.strip()
        second.ssh(f"RAY_AUTH_TOKEN={token} {DEPLOY}/node.sh join {head.ip}")
        (head.home / "places.py").write_text(PLACES)
        (head.home / "cluster.yaml").write_text("replicas: 2\nnodes: 2\nray_address: auto\n")
        flags = "--config cluster.yaml --shards 2 --workers 2"
        done = head.ssh(f"shardwell run {flags} -- {sys.executable} places.py")
        nodes, state = json.loads(done.stdout.partition("[0] ")[2].splitlines()[0])
        assert sorted(nodes) == [[head.name, second.name], [second.name, head.name]]
        wait_until(lambda: not site.actors(), 30)
        assert not Path(state).exists()
