"""Hosts made of namespaces, each with its own network, processes, name, home, disk and sshd.

They hang on a bridge in one more namespace, the operator's. None has a route anywhere else.
"""

import contextlib
import json
import os
import secrets
import subprocess
from pathlib import Path

import psutil

from tests.cluster.support import alive, wait_until
from tests.deploy.tools import BIN, call, require_namespaces, tool
from tests.shared import ROOT

# Its arguments are the host's home, the path at which every host has its own disk, and a command.
BOOT = """
set -e
mount --bind "$0/passwd" /etc/passwd
mount --bind "$0/hosts" /etc/hosts
mount --bind "$0/disk" "$1"
mount -t tmpfs none /run
mkdir /run/sshd
hostname "${0##*/}"
exec "${@:2}"
"""


class Host:
    def __init__(self, network, number):
        self.ip = f"10.77.0.{number}"
        self.namespace = f"{network.name}-{number}"
        self.home = network.folder / f"host-{number}"
        self.name = self.home.name
        self.disk = self.home / "disk"  # The host sees this at `network.disk`.
        self._network = network
        self._port = f"port{number}"
        self._init = None

    def wire(self):
        ip, operator = self._network.ip, self._network.name
        ip(
            "-n",
            operator,
            "link",
            "add",
            self._port,
            "type",
            "veth",
            "peer",
            "eth0",
            "netns",
            self.namespace,
        )
        ip("-n", operator, "link", "set", self._port, "master", "bridge0", "up")
        ip("-n", self.namespace, "address", "add", f"{self.ip}/24", "dev", "eth0")
        ip("-n", self.namespace, "link", "set", "eth0", "up")
        self.disk.mkdir(parents=True)
        (self.home / "passwd").write_text(
            f"operator:*:0:0::{self.home}:/bin/bash\nsshd:*:65533:65534::/:/bin/false\n"
        )
        (self.home / "hosts").write_text(f"127.0.0.1 localhost\n{self.ip} {self.name}\n")
        key = self._network.key
        (self.home / "sshd_config").write_text(
            f"ListenAddress {self.ip}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\n"
            f"StrictModes no\nPidFile none\n"
            f"SetEnv SHARDWELL_RUN_DIR={self.home}/ray PYTHONPATH={ROOT}\n"
        )

    def boot(self):
        isolated = [tool("unshare"), "--pid", "--uts", "--fork", "--kill-child", "--mount-proc"]
        sshd = [tool("sshd"), "-D", "-e", "-f", self.home / "sshd_config"]
        log = self.home / "sshd.log"
        with log.open("w") as output:
            self._init = subprocess.Popen(
                [
                    *(tool("setpriv"), "--pdeathsig", "KILL"),
                    *(tool("ip"), "netns", "exec", self.namespace, *isolated),
                    *("bash", "-c", BOOT, self.home, self._network.disk, *sshd),
                ],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        wait_until(lambda: "listening" in log.read_text() or self._init.poll() is not None)
        assert self._init.poll() is None, log.read_text()

    def kill(self):
        """Every process at once: the kernel ends a namespace's processes with its first."""
        if self._init is not None:
            processes = self.processes()
            self._init.kill()
            self._init.wait()
            self._init = None
            wait_until(lambda: not alive(processes))

    def wipe(self):
        """Leaves a dead host as a new one would be, with nothing of Shardwell's or Ray's."""
        call("rm", "-rf", self.disk, self.home / "ray", self.home / ".ray")
        self.disk.mkdir()

    def cut_off(self):
        """Its packets vanish, and its own link stays up."""
        self._network.ip("-n", self._network.name, "link", "set", self._port, "nomaster")

    def reconnect(self):
        self._network.ip("-n", self._network.name, "link", "set", self._port, "master", "bridge0")

    def processes(self):
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._init.pid).children(recursive=True)
        return []

    def names(self):
        return self._each(psutil.Process.name)

    def named(self, *starts):
        """Returns the processes whose names begin in one of these ways."""
        found = self._each(lambda process: process.name().startswith(starts) and process)
        return [process for process in found if process]

    def command_lines(self):
        return self._each(lambda process: " ".join(process.cmdline()))

    def _each(self, describe):
        found = []
        for process in alive(self.processes()):
            with contextlib.suppress(psutil.Error):
                found.append(describe(process))
        return found

    def strays(self):
        """How often something here has tried an address outside the test's network."""
        table = call(tool("ip"), "netns", "exec", self.namespace, "cat", "/proc/net/snmp").stdout
        names, values = (line.split() for line in table.splitlines()[:2])
        return int(values[names.index("OutNoRoutes")])

    def ssh(self, command, **options):
        line = f"PATH={BIN}:$PATH; {command}"
        return self._network.run(*self._network.ssh, self.ip, line, **options)

    def shardwell(self, arguments):
        return json.loads(self.ssh(f"shardwell {arguments}").stdout.splitlines()[-1])


class Network(contextlib.ExitStack):
    def __init__(self, count):
        super().__init__()
        require_namespaces()
        self.name = f"sw{secrets.token_hex(3)}"
        self.folder = Path("/tmp", self.name)  # short, for the sake of Ray's sockets
        self.key = self.folder / "key"
        self.disk = self.folder / "disk"
        self.hosts = [Host(self, number) for number in range(1, count + 1)]
        self.ssh = [tool("ssh"), "-F", str(self.folder / "ssh_config")]
        self.inside = [tool("ip"), "netns", "exec", self.name]

    def build(self):
        self.folder.mkdir(0o700)
        self.callback(call, "rm", "-rf", self.folder)
        self.disk.mkdir()
        call(tool("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", self.key)
        (self.folder / "known_hosts").write_text(f"* {Path(f'{self.key}.pub').read_text()}")
        (self.folder / "ssh_config").write_text(
            f"User operator\nIdentityFile {self.key}\nBatchMode yes\nConnectTimeout 10\n"
            f"UserKnownHostsFile {self.folder}/known_hosts\n"
        )
        for namespace in (self.name, *(host.namespace for host in self.hosts)):
            self.ip("netns", "add", namespace)
            self.callback(self.ip, "netns", "delete", namespace)
            self.ip("-n", namespace, "link", "set", "lo", "up")
        self.ip("-n", self.name, "link", "add", "bridge0", "type", "bridge")
        self.ip("-n", self.name, "address", "add", "10.77.0.100/24", "dev", "bridge0")
        self.ip("-n", self.name, "link", "set", "bridge0", "up")
        for host in self.hosts:
            self.callback(host.kill)
            host.wire()
            host.boot()

    def ip(self, *arguments):
        call(tool("ip"), *arguments)

    def run(self, *command, env=None, **options):
        """On the operator's machine."""
        variables = {"SHARDWELL_SSH": " ".join(self.ssh), "SHARDWELL_BIN": str(BIN)}
        return call(*self.inside, *command, env=os.environ | variables | (env or {}), **options)
