"""The process between the launcher and Ray. Whatever ends the cluster, this one cleans up.

It does not import Ray, because Ray ends its driver abruptly when the head is lost. It forks the
driver instead. It adopts every orphan below it, so it knows exactly which processes are the
cluster's.
"""

import contextlib
import dataclasses
import os
import shutil
import socket
from pathlib import Path

from ps.cluster import discovery, presence, up_files
from ps.cluster.channel import Channel
from ps.cluster.driver_process import DriverProcess, end_descendants
from ps.cluster.launch_config import LaunchConfig
from ps.cluster.messages import ClusterReady, Detach, Detached, FolderSeeded, StartCluster
from ps.cluster.stop_monitor import StopMonitor
from ps.errors import Error, LaunchError
from ps.transport.security import tokens


def main() -> None:
    """Runs one cluster. Standard input is the socket that leads to the launcher."""
    launcher = Channel(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if (request := launcher.receive(StartCluster)) is None:
        return
    try:
        with contextlib.ExitStack() as cleanup:
            _supervise(request, launcher, cleanup)
    except Error as error:
        launcher.send_error(error)
    except Exception as error:
        launcher.send_error(LaunchError(f"cannot start the cluster: {error}"))
        raise


def _supervise(request: StartCluster, launcher: Channel, cleanup: contextlib.ExitStack) -> None:
    """Starts the cluster, and returns when it is to stop. Unwinding `cleanup` stops it."""
    config = request.config
    if config.ray_address == "auto":
        config = dataclasses.replace(config, ray_address=discovery.find_head())
    state_dir = Path(config.settings.state_dir)
    monitor = StopMonitor(request.owner_pid)
    log = Path(config.scratch, "supervisor.log")
    if request.writes_up_files:
        cleanup.enter_context(up_files.claim(state_dir))
        cleanup.callback(up_files.remove, state_dir)
        monitor.stop_file = state_dir / up_files.STOP
        log = state_dir / "logs" / log.name
        log.parent.mkdir(exist_ok=True)
    for folder in config.own_folders():
        os.mkdir(folder, 0o700)
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if config.detached:
        cleanup.enter_context(presence.announce(presence.run_name(config)))
    cleanup.callback(end_descendants)
    driver = DriverProcess(config, monitor, log, None if request.writes_up_files else launcher)
    cleanup.callback(driver.sweep)
    ready = driver.wait_ready()
    if isinstance(ready, FolderSeeded):
        launcher.send(ready)
    if not isinstance(ready, ClusterReady):
        return
    tokens.publish(ready.address, config.settings.token)
    cleanup.callback(tokens.withdraw, ready.address)
    cleanup.callback(driver.stop)
    if request.writes_up_files:
        info, settings = _cluster_info(config, ready), config.settings
        up_files.write(state_dir, info, settings.token, str(settings.read_token))
    launcher.send(ready)
    asks = request.writes_up_files and monitor.wait(driver.channel, launcher) is launcher
    if asks and launcher.receive(Detach):
        monitor.owner_pid = None
        launcher.send(Detached())
    while monitor.wait(driver.channel) is not None and driver.replace(ready):
        pass


def _cluster_info(config: LaunchConfig, ready: ClusterReady) -> up_files.ClusterInfo:
    settings = config.settings
    return up_files.ClusterInfo(
        address=ready.address,
        metrics_address=ready.metrics_address,
        pid=os.getpid(),
        checkpoints=settings.checkpoint_root or os.path.join(settings.state_dir, "checkpoints"),
        tls=settings.tls,
    )


if __name__ == "__main__":
    main()
