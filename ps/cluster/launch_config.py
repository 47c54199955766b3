"""The checked options of a launch."""

import dataclasses
import importlib.util
import ipaddress
import math
import os
import re
import secrets
import socket
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ps import limits
from ps.cluster import checks
from ps.errors import DeviceError, InvalidError
from ps.settings import DURABILITIES, Settings
from ps.slices import as_choice
from ps.tls import Tls
from ps.transport.addresses import join_address, split_address
from ps.transport.security import tokens

DEVICES = ("cpu", "numpy", "cuda")
LOOPBACK = "127.0.0.1"
# A private Ray is recognized by this name of its temporary folder.
SCRATCH_NAME = re.compile(r"shardwell-[0-9a-f]{10}")
# Ray's socket paths add 85 bytes to the temporary folder's path, and a socket's path may have 107.
_LONGEST_TEMP = 20


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    """Everything that the supervisor, the driver and the actors need to start one cluster.

    `settings` is the part that the coordinator and the shards use themselves. `ps.launch` documents
    the fields that are named after its options.
    """

    settings: Settings
    shards: int
    devices: list[str]  # The list repeats for the shards that scaling adds.
    ray_address: str | None
    nodes: int
    host: str | None  # This is None on a joined Ray, where each process binds its node's address.
    metrics_port: int | None
    cpus_per_shard: float
    gpus_per_shard: float | None
    timeout: float
    scratch: str  # A private Ray keeps its files here. The supervisor creates and removes it.
    temporary: bool  # If this is set, the supervisor creates and removes `state_dir` too.
    resumes: bool = False  # This says that `state_dir` already holds a cluster.
    shards_inherited: bool = False  # This says that `shards` is only what `state_dir` last had.
    # The folder's shards are all in copy 0 or new, so the driver can guess which copies to start.
    has_first_copies: bool = True
    adopts: bool = False  # This is set for a driver that takes over from one that has died.
    # A cluster with detached actors waits this long for Ray's head. They end after twice as long.
    head_seconds: float = 300.0
    # This is what `ps.cluster.saved_options` is to write into `state_dir`.
    options_to_save: dict[str, Any] | None = None
    # These describe the workers of `shardwell run`, whose GPUs are reserved before the shards are
    # placed.
    workers: int = 0
    gpus_per_worker: int = 0

    @property
    def detached(self) -> bool:
        """Says whether the copies outlive the driver. The workers of `shardwell run` would not."""
        return self.ray_address is not None and self.settings.replicas > 1 and not self.workers

    @property
    def starts_shards_early(self) -> bool:
        """Says whether the driver starts the shards without waiting for the coordinator to ask."""
        settings = self.settings
        return settings.replicas == 1 and not settings.keepers and self.has_first_copies

    @property
    def requested_shards(self) -> int | None:
        """The number for the coordinator. With None it goes by its state, which may be newer."""
        return None if self.shards_inherited or self.adopts else self.shards

    def device(self, index: int) -> str:
        return self.devices[index % len(self.devices)]

    def own_folders(self) -> list[str]:
        """Returns the folders that are created for this launch and removed at its end."""
        return [self.scratch, *([self.settings.state_dir] if self.temporary else [])]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "LaunchConfig":
        tls = data["settings"]["tls"]
        settings = Settings(**data["settings"] | {"tls": tls and Tls(**tls)})
        return dataclasses.replace(cls(**data), settings=settings)


def make_config(options: Mapping[str, Any]) -> LaunchConfig:
    """Checks `options`, which has every argument of `ps.launch`. It starts and writes nothing."""
    shards = checks.whole("shards", options["shards"], 1, limits.SHARDS)
    ray_address = _optional(options, "ray_address", _ray_address)
    private = ray_address is None
    nodes = checks.whole("nodes", options["nodes"], 1)
    if private and nodes > 1:
        raise InvalidError(f"nodes={nodes} needs ray_address: a private Ray has one node")
    if not private and options["host"] is not None:
        raise InvalidError("leave out host with ray_address: each process binds its node's address")
    host = _host(options["host"]) if private else None
    settings = _settings(options, local=host is not None and ipaddress.ip_address(host).is_loopback)
    metrics_port = _optional(options, "metrics_port", checks.whole, 0, 65535)
    if metrics_port and metrics_port == settings.port:
        raise InvalidError(f"port and metrics_port must differ, but both are {metrics_port}")
    temp = tempfile.gettempdir()
    temp = temp if len(os.fsencode(temp)) <= _LONGEST_TEMP else "/tmp"
    return LaunchConfig(
        settings=settings,
        shards=shards,
        devices=_devices(options["device"], shards, private),
        ray_address=ray_address,
        nodes=nodes,
        host=host,
        metrics_port=metrics_port,
        cpus_per_shard=_cpus(options["cpus_per_shard"]),
        gpus_per_shard=_optional(options, "gpus_per_shard", _gpu_share),
        timeout=checks.number("timeout", options["timeout"], 0.001),
        scratch=os.path.join(temp, f"shardwell-{secrets.token_hex(5)}"),
        temporary=options["state_dir"] is None,
    )


def _optional(options: Mapping[str, Any], name: str, check: Callable[..., Any], *args: Any) -> Any:
    return None if options[name] is None else check(name, options[name], *args)


def _settings(options: Mapping[str, Any], *, local: bool) -> Settings:
    """Builds the servers' settings. `local` says that the cluster listens only on loopback."""
    run = secrets.token_hex(8)
    given = _optional(options, "state_dir", checks.folder)
    state_dir = given or os.path.join(tempfile.gettempdir(), f"shardwell-state-{run}")
    checkpoints = os.path.join(state_dir, "checkpoints")
    every = _optional(options, "checkpoint_every", checks.number, 0.001)
    periodic = _optional(options, "checkpoint_dir", checks.location)
    if every is not None and periodic is None and given is None:
        raise InvalidError("checkpoint_every needs a checkpoint_dir or a state_dir to save into")
    root = _optional(options, "checkpoint_root", checks.location)
    token = _token(options["token"])
    replicas = checks.whole("replicas", options["replicas"], 1, limits.REPLICAS)
    min_replicas = checks.whole("min_replicas", options["min_replicas"], 1, limits.REPLICAS)
    if min_replicas > replicas:
        raise InvalidError(f"min_replicas={min_replicas} must not exceed replicas={replicas}")
    return Settings(
        state_dir=state_dir,
        token=token,
        read_token=_read_token(options["read_token"], token),
        run=run,
        durability=as_choice(options["durability"], "durability", DURABILITIES),
        replicas=replicas,
        min_replicas=min_replicas,
        lost_hosts=checks.whole("lost_hosts", options["lost_hosts"], 0),
        keepers=replicas > 1 and options["ray_address"] is not None,
        restore=_optional(options, "restore", checks.location),
        port=checks.whole("port", options["port"], 0, 65535),
        tls=_tls(options["tls"]),
        checkpoint_root=root or (None if local else checkpoints),
        checkpoint_dir=periodic or (None if every is None else checkpoints),
        checkpoint_every=every,
        checkpoint_keep=checks.whole("checkpoint_keep", options["checkpoint_keep"], 1),
        snapshot_every=checks.number("snapshot_every", options["snapshot_every"], 0.001),
        memory_limit=_optional(options, "memory_limit", checks.size),
        threads=_optional(options, "threads", checks.whole, 1, 1024),
        worker_timeout=checks.number("worker_timeout", options["worker_timeout"], 0.001),
    )


def _token(token: Any) -> str:
    if token is None:  # Clients prefer the variable to the token file, so the cluster must too.
        token = os.environ.get("SHARDWELL_TOKEN") or tokens.new_token()
    return tokens.check_token(token)


def _read_token(given: Any, token: str) -> str:
    if given is None:
        given = os.environ.get("SHARDWELL_READ_TOKEN") or tokens.derive_read_token(token)
    if tokens.check_token(given) == token:
        raise InvalidError("read_token must differ from token, or its holders could write")
    return str(given)


def _tls(tls: Any) -> Tls | None:
    if tls is None and (tls := Tls.from_environment()) is None:
        return None
    if not isinstance(tls, Tls):
        raise InvalidError(f"tls must be a ps.Tls, not {type(tls).__name__}")
    if tls.cert is None:
        raise InvalidError("a cluster's tls needs cert and key: give the paths of their PEM files")
    return tls


def _devices(device: Any, shards: int, private: bool) -> list[str]:
    if isinstance(device, list | tuple) and len(device) != shards:
        raise InvalidError(f"device lists {len(device)} devices for {shards} shards: give one each")
    listed = device if isinstance(device, list | tuple) else [device]
    devices = [as_choice(each, "device", DEVICES) for each in listed]
    if private and "cuda" in devices and importlib.util.find_spec("cupy") is None:
        raise DeviceError(
            'device="cuda" needs CuPy: install Shardwell with the extra cuda12 or cuda13, '
            'or use device="cpu"'
        )
    return devices


def _cpus(value: Any) -> float:
    cpus = checks.number("cpus_per_shard", value, 0)
    if cpus > 1 and not cpus.is_integer():
        raise InvalidError(f"cpus_per_shard above 1 must be whole for Ray, not {cpus}")
    return round(cpus, 4)  # Ray counts resources in ten-thousandths.


def _gpu_share(name: str, value: Any) -> float:
    """Rounds the share down to Ray's resolution, so that six shares of 1/6 fit on a GPU."""
    return math.floor(checks.number(name, value, 0.001, 1) * 10_000 + 1e-6) / 10_000


def _ray_address(name: str, address: Any) -> str:
    try:
        return "auto" if address == "auto" else join_address(*split_address(address))
    except InvalidError as error:
        raise InvalidError(f'{name} must be a Ray head or "auto", but {error}') from None


def _host(host: Any) -> str:
    """Resolves the host of a private Ray, and checks that this machine can listen on it."""
    if host is None:
        return LOOPBACK
    try:
        family, _, _, _, (address, *_) = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.bind((address, 0))
    except (OSError, TypeError, ValueError):
        raise InvalidError(f"host must be an address of this machine, not {host!r}") from None
    if ipaddress.ip_address(address).is_unspecified:
        raise InvalidError(f"host is also what workers dial: give one address, not {host!r}")
    return str(address)
