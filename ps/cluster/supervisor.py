"""The process between the launcher and Ray. Whatever ends the cluster, this one cleans up.

It does not import Ray, because Ray ends its driver abruptly when the head is lost. It forks the
driver instead. It adopts every orphan below it, so it knows exactly which processes are the
cluster's.
"""

import contextlib
import ctypes
import dataclasses
import math
import os
import select
import shutil
import signal
import socket
import time
import traceback
from pathlib import Path
from typing import NoReturn

import psutil

from ps.cluster import discovery, up_files
from ps.cluster.channel import Channel, M
from ps.cluster.launch_config import LaunchConfig
from ps.cluster.messages import ClusterReady, Detach, Detached, Proceed, RayConnected, StartCluster
from ps.errors import Error, LaunchError
from ps.transport.security import tokens

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.25
_DRIVER_STOP_SECONDS = 140.0


class StopMonitor:
    """Waits for a message, or for a reason to stop the cluster.

    The reasons are a signal, the end of the owning process, and the stop file of `shardwell down`.
    """

    def __init__(self, owner_pid: int) -> None:
        # The owner's end shows as a change of our parent id. A pipe would not show it, because the
        # launcher's forked children would hold it open. None means detached.
        self.owner_pid: int | None = owner_pid
        self.stop_file: Path | None = None
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    def wait(self, *channels: Channel, until: float = math.inf) -> Channel | None:
        """Returns a channel that can be read, or None if it is time to stop.

        It raises `TimeoutError` once the monotonic clock has passed `until`.
        """
        while self.owner_pid in (None, os.getppid()):
            if self.stop_file is not None and os.path.exists(self.stop_file):
                break
            ends = [self._signals, *(channel.socket for channel in channels)]
            readable = select.select(ends, [], [], _POLL_SECONDS)[0]
            if self._signals in readable:
                break
            if readable:
                return next(channel for channel in channels if channel.socket in readable)
            if time.monotonic() > until:
                raise TimeoutError
        return None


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
    cleanup.callback(_end_descendants)
    driver = _fork_driver(config, None if request.writes_up_files else launcher)
    if (ready := _wait_ready(config, monitor, driver, log)) is None:
        return
    tokens.publish(ready.address, config.settings.token)
    cleanup.callback(tokens.withdraw, ready.address)
    cleanup.callback(_stop_driver, driver)
    if request.writes_up_files:
        info, settings = _cluster_info(config, ready), config.settings
        up_files.write(state_dir, info, settings.token, str(settings.read_token))
    launcher.send(ready)
    may_detach = request.writes_up_files
    if may_detach and monitor.wait(driver, launcher) is launcher and launcher.receive(Detach):
        monitor.owner_pid = None
        launcher.send(Detached())
    if monitor.wait(driver) is driver:
        raise _ended("under the cluster", log)


def _wait_ready(
    config: LaunchConfig, monitor: StopMonitor, driver: Channel, log: Path
) -> ClusterReady | None:
    """Waits for the driver to start the cluster, and returns None if it is time to stop.

    The timeout is enforced here, because the driver's calls to Ray can hang.
    """

    def receive(expected: type[M], until: float) -> M | None:
        try:
            if monitor.wait(driver, until=until) is None:
                return None
        except TimeoutError:
            ray = f"the Ray at {config.ray_address}" if config.ray_address else "the private Ray"
            raise LaunchError(
                f"{ray} did not answer within {config.timeout:g} s: check it, or raise `timeout`"
            ) from None
        if (message := driver.receive(expected)) is None:
            raise _ended("while the cluster was starting", log)
        return message

    deadline = time.monotonic() + config.timeout
    if receive(RayConnected, deadline) is None:
        return None
    # The driver waits for this, because two messages in one buffered read would hide the second
    # from `wait`.
    driver.send(Proceed())
    # By this later deadline, a driver that is not stuck has closed its shards and sent a more exact
    # error.
    return receive(ClusterReady, deadline + _DRIVER_STOP_SECONDS + 30)


def _ended(when: str, log: Path) -> LaunchError:
    """Returns the error for a driver that has died, with the end of its log."""
    tail = log.read_text(errors="replace").strip().splitlines()[-15:]
    return LaunchError("\n".join([f"Ray ended {when}. It last said:", *tail]))


def _cluster_info(config: LaunchConfig, ready: ClusterReady) -> up_files.ClusterInfo:
    settings = config.settings
    return up_files.ClusterInfo(
        address=ready.address,
        metrics_address=ready.metrics_address,
        pid=os.getpid(),
        checkpoints=settings.checkpoint_root or os.path.join(settings.state_dir, "checkpoints"),
        tls=settings.tls,
    )


def _fork_driver(config: LaunchConfig, launcher: Channel | None) -> Channel:
    """Forks the driver, and returns the channel to it.

    Once the cluster is up, the driver runs the workers of a command from `launcher`, if one comes.
    """
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        ours.close()
        _become_driver(config, Channel(theirs), launcher)
    theirs.close()
    return Channel(ours)


def _become_driver(config: LaunchConfig, supervisor: Channel, launcher: Channel | None) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        from ps.cluster import runtime

        # This must come before Ray is imported, which is when it reads its variables.
        runtime.prepare(config)
        from ps.cluster.driver import drive

        drive(config, supervisor, launcher)
    except Error as error:
        supervisor.send_error(error)
    except BaseException:
        traceback.print_exc()
    finally:
        # If the supervisor was killed, Ray's agents would otherwise stay for a minute.
        _end_descendants()
        os._exit(0)


def _stop_driver(driver: Channel) -> None:
    """Tells the driver to stop, and waits while the shards take their last snapshots."""
    driver.socket.shutdown(socket.SHUT_WR)
    select.select([driver.socket], [], [], _DRIVER_STOP_SECONDS)


def _end_descendants() -> None:
    """Kills and reaps every process below this one."""
    deadline = time.monotonic() + 10
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


if __name__ == "__main__":
    main()
