"""The process between the launcher and Ray. Whatever ends the cluster, this one cleans up.

It loads no Ray, which ends its driver abruptly when the head is lost, and it adopts every orphan
below it, so it knows exactly which processes are the cluster's.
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
from ps.cluster.channel import Channel, Message
from ps.cluster.launch_config import LaunchConfig
from ps.errors import Error, LaunchError
from ps.transport.security import tokens

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.25
_DRIVER_STOP_SECONDS = 140.0


class StopMonitor:
    """Waits for a message, or for one of the reasons to stop."""

    def __init__(self, owner_pid: int) -> None:
        # By parent id, not by a pipe's end, which the launcher's forked children would hold open.
        self.owner_pid: int | None = owner_pid
        self.stop_file: Path | None = None
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    def wait(self, *channels: Channel, until: float = math.inf) -> Channel | None:
        """One that can be read, or None if it is time to stop. Raises `TimeoutError`."""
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
    launcher = Channel(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if (order := launcher.receive()) is None:
        return
    try:
        with contextlib.ExitStack() as cleanup:
            _supervise(order, launcher, cleanup)
    except Error as error:
        launcher.send_error(error)
    except Exception as error:
        launcher.send_error(LaunchError(f"cannot start the cluster: {error}"))
        raise


def _supervise(order: Message, launcher: Channel, cleanup: contextlib.ExitStack) -> None:
    config = LaunchConfig.from_json(order["config"])
    if config.ray_address == "auto":
        config = dataclasses.replace(config, ray_address=discovery.find_head())
    state_dir = Path(config.settings.state_dir)
    monitor = StopMonitor(order["owner"])
    log = Path(config.scratch, "supervisor.log")
    if order["writes_up_files"]:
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
    driver = _fork_driver(config, None if order["writes_up_files"] else launcher)
    if (ready := _wait_ready(config, monitor, driver, log)) is None:
        return
    tokens.publish(ready["address"], config.settings.token)
    cleanup.callback(tokens.withdraw, ready["address"])
    cleanup.callback(_stop_driver, driver)
    if order["writes_up_files"]:
        up_files.write(state_dir, _cluster_info(config, ready), config.settings.token)
    launcher.send(ready)
    if (
        order["writes_up_files"]
        and monitor.wait(driver, launcher) is launcher
        and launcher.receive()
    ):
        monitor.owner_pid = None
        launcher.send({"detached": True})
    if monitor.wait(driver) is driver:
        raise _ended("under the cluster", log)


def _wait_ready(
    config: LaunchConfig, monitor: StopMonitor, driver: Channel, log: Path
) -> Message | None:
    """None if it is time to stop. Calls to Ray can hang, so the driver cannot bound them itself."""

    def receive(until: float) -> Message | None:
        try:
            if monitor.wait(driver, until=until) is None:
                return None
        except TimeoutError:
            ray = f"the Ray at {config.ray_address}" if config.ray_address else "the private Ray"
            raise LaunchError(
                f"{ray} did not answer within {config.timeout:g} s: check it, or raise `timeout`"
            ) from None
        if (message := driver.receive()) is None:
            raise _ended("while the cluster was starting", log)
        return message

    deadline = time.monotonic() + config.timeout
    if receive(deadline) is None:
        return None
    driver.send({"proceed": True})  # Two messages in one read would hide the second from `wait`.
    # A driver that is not stuck has by then closed its shards, and sent a more exact error.
    return receive(deadline + _DRIVER_STOP_SECONDS + 30)


def _ended(when: str, log: Path) -> LaunchError:
    tail = log.read_text(errors="replace").strip().splitlines()[-15:]
    return LaunchError("\n".join([f"Ray ended {when}. It last said:", *tail]))


def _cluster_info(config: LaunchConfig, ready: Message) -> up_files.ClusterInfo:
    settings = config.settings
    return up_files.ClusterInfo(
        address=ready["address"],
        metrics_address=ready["metrics_address"],
        pid=os.getpid(),
        checkpoints=settings.checkpoint_root or os.path.join(settings.state_dir, "checkpoints"),
        tls=settings.tls,
    )


def _fork_driver(config: LaunchConfig, launcher: Channel | None) -> Channel:
    """Once the cluster is up, the driver takes a job from `launcher`, if one comes."""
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

        runtime.prepare(config)  # before Ray is imported, which is when it reads its variables
        from ps.cluster.driver import drive

        drive(config, supervisor, launcher)
    except Error as error:
        supervisor.send_error(error)
    except BaseException:
        traceback.print_exc()
    finally:
        _end_descendants()  # in case the supervisor was killed: Ray's agents would stay a minute
        os._exit(0)


def _stop_driver(driver: Channel) -> None:
    """Let it close the shards, which may take their last snapshots."""
    driver.socket.shutdown(socket.SHUT_WR)
    select.select([driver.socket], [], [], _DRIVER_STOP_SECONDS)


def _end_descendants() -> None:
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
