"""`ps.launch`, and the part of a cluster that runs in the user's own process."""

import atexit
import inspect
import logging
import os
import shutil
import site
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from ps import limits
from ps.cluster import checks, saved_options
from ps.cluster.channel import Channel, M
from ps.cluster.launch_config import LaunchConfig, make_config
from ps.cluster.messages import ClusterReady, Detach, Detached, FolderSeeded, StartCluster
from ps.errors import InvalidError, LaunchError
from ps.protocol.namespaces import DEFAULT
from ps.settings import Settings
from ps.tls import Tls
from ps.transport.security import tokens

log = logging.getLogger(__name__)

T = TypeVar("T")
Location = str | os.PathLike[str]
STOP_SECONDS = 150.0  # This is the longest that a supervisor takes to stop, if shards hang.


class SupervisorProcess:
    """The launcher's handle on the supervisor, the child process that runs a cluster.

    Creating it starts the cluster and waits until that is serving. The cluster stops when this
    process ends, unless it is `detached`.
    """

    def __init__(
        self,
        config: LaunchConfig,
        resolve_again: Callable[[str], LaunchConfig],
        *,
        writes_up_files: bool = False,
        detached: bool = False,
    ) -> None:
        """Starts the cluster, which may end up with another `config` than this one.

        If its state folder turns out to be empty only on this host, `resolve_again` gets a message
        that says so, and returns the configuration for the folder as it is now.
        """
        self._owner_pid = os.getpid()
        ready = self._start(config, writes_up_files, detached)
        if isinstance(ready, FolderSeeded):
            state_dir = config.settings.state_dir
            config = resolve_again(f"{state_dir} resumes the cluster that {ready.source} holds")
            ready = self._start(config, writes_up_files, detached)
        if isinstance(ready, FolderSeeded):
            raise LaunchError(f"cannot resume the cluster that {ready.source} holds; launch there")
        self.address = ready.address
        self.metrics_address = ready.metrics_address

    def _start(
        self, config: LaunchConfig, writes_up_files: bool, detached: bool
    ) -> ClusterReady | FolderSeeded:
        self.config = config
        self._stopped = False
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ps.cluster.supervisor"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=_environment(),
                # The user's code handles Ctrl-C, so it must not reach the child.
                start_new_session=True,
            )
        self.channel = Channel(ours)
        self.address = ""
        try:
            self.channel.send(StartCluster(config, self._owner_pid, writes_up_files))
            ready = self.receive(ClusterReady, FolderSeeded)
            assert isinstance(ready, ClusterReady | FolderSeeded)
            if isinstance(ready, FolderSeeded):
                self.stop()
            # It detaches only now, so that an interrupted command leaves nothing half started.
            elif detached:
                self.channel.send(Detach())
                self.receive(Detached)
        except BaseException:
            self.stop()
            raise
        return ready

    def receive(self, *expected: type[M]) -> M:
        """Returns the next message, and raises `LaunchError` if the supervisor has gone."""
        message = self.channel.receive(*expected)
        if message is None:
            raise LaunchError("the cluster was stopped from outside, or its Ray has ended")
        return message

    def stop(self) -> None:
        # A forked child of the launcher must not end the cluster.
        if os.getpid() != self._owner_pid or self._stopped:
            return
        self.process.terminate()
        self.channel.close()
        try:
            self.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if self.process.returncode < 0:  # It was killed, and had no chance to clean up.
            for folder in self.config.own_folders():
                shutil.rmtree(folder, ignore_errors=True)
            if self.address:
                tokens.withdraw(self.address)
        self._stopped = True


class Cluster:
    """A running cluster, from `ps.launch`. It ends at `shutdown()`, or with this process."""

    def __init__(self, supervisor: SupervisorProcess) -> None:
        self._supervisor = supervisor
        atexit.register(supervisor.stop)

    @property
    def address(self) -> str:
        """The HOST:PORT to give to `ps.connect`."""
        return self._supervisor.address

    @property
    def token(self) -> str:
        """The cluster's token, which workers of other users or on other machines must be given.

        This user's processes on this machine find it by themselves.
        """
        return self._supervisor.config.settings.token

    @property
    def read_token(self) -> str:
        """A token that can only pull, scan, follow and read the status."""
        return str(self._supervisor.config.settings.read_token)

    @property
    def metrics_address(self) -> str | None:
        """The HOST:PORT of the Prometheus metrics, if `metrics_port` was given."""
        return self._supervisor.metrics_address

    def shutdown(self) -> None:
        """Stops the cluster's processes and removes its temporary files. It may be repeated."""
        self._supervisor.stop()
        atexit.unregister(self._supervisor.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        return f"Cluster(address={self.address!r})"


@dataclass(frozen=True, repr=False)
class _Default:
    """Marks an argument that was left out, which a state folder may then supply."""

    value: Any

    def __repr__(self) -> str:
        return repr(self.value)  # This makes `help` show the value that a new folder gets.


def _default(value: T) -> T:
    return cast(T, _Default(value))


def launch(
    shards: int | None = None,
    *,
    ray_address: str | None = _default(None),
    device: str | Sequence[str] = _default("cpu"),
    state_dir: Location | None = None,
    durability: str = _default(Settings.durability),
    restore: Location | None = None,
    token: str | None = None,
    read_token: str | None = None,
    tls: Tls | None = _default(None),
    host: str | None = _default(None),
    port: int = _default(Settings.port),
    metrics_port: int | None = _default(None),
    checkpoint_root: Location | None = _default(None),
    checkpoint_dir: Location | None = _default(None),
    checkpoint_every: float | None = _default(None),
    checkpoint_keep: int = _default(Settings.checkpoint_keep),
    snapshot_every: float = _default(Settings.snapshot_every),
    memory_limit: int | str | None = _default(None),
    threads: int | None = _default(None),
    worker_timeout: float = _default(Settings.worker_timeout),
    nodes: int = 1,
    cpus_per_shard: float = _default(0.0),
    gpus_per_shard: float | None = _default(None),
    timeout: float = 600.0,
    replicas: int = _default(Settings.replicas),
    min_replicas: int = _default(Settings.min_replicas),
    lost_hosts: int = Settings.lost_hosts,
) -> Cluster:
    """Starts a coordinator and `shards` shards, and returns once all of them are serving.

    A used `state_dir` keeps the options of its last launch, and a log message names them. An
    argument that is given wins, even with its default value. `ray_address`, `nodes`, `host`,
    `restore`, `timeout`, `lost_hosts` and the tokens hold for one launch only.

    Args:
        shards: The number of shards, which may exceed that of the cores. By default it is as many
            as `state_dir` has, or 1.
        ray_address: The HOST:PORT of a Ray head, or "auto"; this machine must be one of its
            nodes. None starts a private Ray on loopback.
        device: "cpu", "cuda" or "numpy" (the slow reference), or a list with one for each shard.
        state_dir: Where logs and snapshots go. A launch on a used folder resumes. Without replicas,
            several nodes must share it to survive the loss of one. None uses a temporary folder.
        durability: What an acknowledged push survives. "log": the death of a process. "fsync":
            the loss of a node. "checkpoint": neither, until the next snapshot.
        restore: The path or URL of a checkpoint to start from. It fills the default namespace.
        token: What clients must present. By default SHARDWELL_TOKEN, or else a random one.
        read_token: What clients that may only read present. By default SHARDWELL_READ_TOKEN, or
            else one that is derived from `token`.
        tls: Certificates, at the same paths on every node. By default from the environment.
        host: For a private Ray, an address of this machine to listen on in place of loopback.
        port: The coordinator's port. 0 picks a free one.
        metrics_port: The port on which to serve Prometheus metrics. 0 picks a free one.
        checkpoint_root: Clients may save only below it. By default any path for a private
            cluster on loopback, and `state_dir`/checkpoints otherwise.
        checkpoint_dir: Where periodic checkpoints go; by default `state_dir`/checkpoints.
        checkpoint_every: Seconds between periodic checkpoints. None takes none.
        checkpoint_keep: How many periodic checkpoints stay.
        snapshot_every: With "checkpoint" durability, the seconds between snapshots.
        memory_limit: Bytes, or a size such as "8GiB", beyond which a shard refuses new rows. It
            is reserved from Ray. By default a share of the machine, and nothing is reserved.
        threads: The number of threads in each shard. By default it uses the cores that are spare.
        worker_timeout: Seconds of silence after which a worker is dropped from its group.
        nodes: Wait until Ray has this many nodes, the head included, before placing shards.
        cpus_per_shard: CPUs to reserve from Ray for each shard.
        gpus_per_shard: The share of one GPU to reserve for each "cuda" shard. By default the
            largest share with which all fit.
        timeout: Seconds to wait for Ray, for its nodes and for the shards to load their state.
        replicas: How many copies each shard has in all, from 1 to 3. They go to different nodes
            where there are enough, and a backup takes over when its primary is lost.
        min_replicas: A shard with fewer level copies than this refuses writes.
        lost_hosts: How many hosts are gone for good with their state folders. A launch needs this
            only if it finds too few mirrors of the catalog, and its error then says so.

    Raises:
        InvalidError: An option is wrong; nothing was started.
        DeviceError: A GPU or CuPy is missing.
        LaunchError: Ray cannot be reached, or has no room for the shards.
    """
    given = {name: value for name, value in locals().items() if not isinstance(value, _Default)}

    def resolve_again(reason: str) -> LaunchConfig:
        log.warning(reason)
        return resolve_config(given)

    return Cluster(SupervisorProcess(resolve_config(given), resolve_again))


DEFAULTS = {
    name: each.default.value if isinstance(each.default, _Default) else each.default
    for name, each in inspect.signature(launch).parameters.items()
} | {"shards": 1}


def resolve_config(
    options: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
    notify: Callable[[str], None] = log.warning,
) -> LaunchConfig:
    """Returns the configuration that `launch(**options)` would start with.

    What `options` lacks comes from the state folder, and then from a command's own `defaults`.
    `notify` gets the messages that tell the user what came from the folder.
    """
    if unknown := [str(name) for name in options if name not in DEFAULTS]:
        raise InvalidError(
            f"unknown option {', '.join(unknown)}; the options are {', '.join(DEFAULTS)}"
        )
    given, defaults = dict(options), DEFAULTS | dict(defaults or {})
    if (shards := given.pop("shards", None)) is not None:
        given["shards"] = checks.whole("shards", shards, 1, limits.SHARDS)
    namespace = os.environ.get("SHARDWELL_NAMESPACE", "").strip() or DEFAULT
    if given.get("restore") is not None and namespace != DEFAULT:
        notify(f"restore fills the namespace {DEFAULT!r}, not SHARDWELL_NAMESPACE's {namespace!r}")
    if given.get("state_dir") is None:
        return make_config(defaults | given)
    if "tls" not in given and (tls := Tls.from_environment()):
        given["tls"] = tls
    state_dir = checks.folder("state_dir", given["state_dir"])
    found = saved_options.inherit(state_dir, given)
    changed = [
        f"{name}={value!r}" for name, value in found.options.items() if value != defaults[name]
    ]
    if changed:
        notify(f"{state_dir} keeps from its last launch: {', '.join(changed)}")
    if found.warning:
        notify(found.warning)
    config = make_config(defaults | found.options | given)
    keepers = config.settings.keepers or (found.mirrored and config.ray_address is not None)
    return replace(
        config,
        settings=replace(config.settings, keepers=keepers),
        resumes=found.used,
        shards_inherited="shards" in found.options,
        has_first_copies=found.has_first_copies,
        options_to_save=saved_options.to_save(config, found.options | given),
    )


def _environment() -> dict[str, str]:
    """Returns this process's environment, set up so that a child imports the same `ps`."""
    paths = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    source = str(Path(__file__).parents[2])
    if source not in (*site.getsitepackages(), site.getusersitepackages(), *paths):
        paths.insert(0, source)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
