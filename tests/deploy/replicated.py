"""A cluster with replicas on three hosts that share no folder, and a worker that trains on it."""

import contextlib
import json
import os
import subprocess
import sys

from tests.cluster import trainer
from tests.cluster.support import last_json, started, undisturbed, wait_until
from tests.deploy.hosts import Network
from tests.deploy.tools import DEPLOY

TOKEN = "the-same-at-every-launch"
ACTORS = ("ray::Shard", "ray::Keeper", "ray::Coordinat")


class Site:
    """The hosts as their operator sees them. `hosts` is the list for hosts.sh, the head first."""

    def __init__(self, network):
        self.network = network
        self.hosts = list(network.hosts)
        self.state = network.disk / "state"
        self.address = None
        self._worker = None

    def script(self, verb, *flags, **options):
        listed = self.network.folder / "hosts"
        listed.write_text("\n".join(host.ip for host in self.hosts))
        command = (DEPLOY / "hosts.sh", verb, listed, self.state, *flags)
        return self.network.run(*command, env={"SHARDWELL_TOKEN": TOKEN}, **options)

    def up(self, *flags):
        done = self.script("up", "--json", *flags)
        self.address = last_json(done)["address"]
        return done

    def shardwell(self, arguments, **options):
        return self.hosts[0].ssh(f"shardwell {arguments} --state-dir {self.state}", **options)

    def down(self, *flags):
        """Brings it down, and checks that nothing is left and that nothing has tried to leave."""
        done = self.script("down", "--json", *flags)
        with contextlib.suppress(AssertionError):  # The next check names what is left.
            wait_until(lambda: all(host.names() == ["sshd"] for host in self.hosts), 30)
        assert [host.names() for host in self.hosts] == [["sshd"]] * len(self.hosts)
        assert [host.strays() for host in self.hosts] == [0] * len(self.hosts)
        return last_json(done)

    def actors(self):
        processes = (process for host in self.hosts for process in host.named(*ACTORS))
        return set(processes)

    def folders(self):
        """Returns the folders of the copies on all the hosts' own disks."""
        return [path for host in self.hosts for path in host.disk.glob("state/shard-*")]

    @contextlib.contextmanager
    def training(self):
        """Trains meanwhile, and at the end compares every bit with an undisturbed run."""
        command = (*self.network.inside, sys.executable, "-m", trainer.__name__, self.address)
        with started(*command, env=os.environ | {"SHARDWELL_TOKEN": TOKEN}) as self._worker:
            self.trains()
            yield
            self.trains()
            steps, digest = self._ask("finish")
        assert digest == trainer.digest(undisturbed(steps))

    def trains(self):
        """Returns once the worker has taken some more steps."""
        self._ask("step")

    def status(self):
        """The worker asks, since it follows the coordinator and is quicker than a command."""
        return self._ask("status")

    def wait_level(self, on, seconds=120):
        """Waits until each shard has just its level copies, on different ones of these hosts."""

        def level():
            status, names = self.status(), {host.name for host in on}
            for shard in status["shards"]:
                nodes = [copy["node"] for copy in shard["replicas"]]
                apart = len(names.intersection(nodes)) == len(nodes) == status["replicas"]
                if shard["short"] or shard["state"] != "serving" or not apart:
                    return None
            return status

        return wait_until(level, seconds, pause=0.3)

    def wait_hosts(self, hosts, without=()):
        """Waits until just these hosts answer and mirror the catalog, under none of those ids."""

        def joined():
            status = self.status()
            found = [
                h["address"] for h in status["hosts"] if h["answers"] and h["id"] not in without
            ]
            return sorted(found) == sorted(host.ip for host in hosts) and (
                status["mirrors"] == dict.fromkeys(("wanted", "current"), len(hosts))
            )

        wait_until(joined, 120, pause=0.3)

    def ids(self):
        return {host["address"]: host["id"] for host in self.status()["hosts"]}

    def _ask(self, word):
        print(word, file=self._worker.stdin, flush=True)
        line = self._worker.stdout.readline()
        assert line, "the worker has ended"
        return json.loads(line)


@contextlib.contextmanager
def site_of(count):
    """If the test fails, this prints the end of each host's logs."""
    with Network(count) as network:
        network.build()
        try:
            yield Site(network)
        except BaseException:
            logs = sorted(network.folder.glob("host-*/disk/state/logs/*.log"))
            subprocess.run(["tail", "-n", "40", *logs, os.devnull])
            raise
