"""The supervisor's side of the Ray driver: it forks one, replaces it, and ends it."""

import contextlib
import ctypes
import dataclasses
import os
import select
import signal
import socket
import time
import traceback
from pathlib import Path
from typing import NoReturn

import psutil

from ps.cluster import discovery, runtime
from ps.cluster.channel import Channel, M
from ps.cluster.launch_config import LaunchConfig
from ps.cluster.messages import ClusterClosed, ClusterReady, FolderSeeded, Proceed, RayConnected
from ps.cluster.stop_monitor import StopMonitor
from ps.errors import ConflictError, Error, LaunchError
from ps.transport.addresses import split_address

_PR_SET_CHILD_SUBREAPER = 36
_STOP_SECONDS = 140.0
_REJOIN_SECONDS = 30.0  # A later driver gets this long to join Ray, and then another is tried.


class DriverProcess:
    """The cluster's current driver. Only a cluster with detached actors has more than one."""

    def __init__(
        self, config: LaunchConfig, monitor: StopMonitor, log: Path, launcher: Channel | None
    ) -> None:
        """Forks the first driver, which later runs the workers of a command from `launcher`."""
        self._config, self._monitor, self._log = config, monitor, log
        self._may_leave_actors = False
        self._replacing = False  # While this is set, no driver has the cluster in hand.
        self.channel = _fork(config, launcher)

    def wait_ready(self) -> ClusterReady | FolderSeeded | None:
        """Waits for the driver to start the cluster, and returns None if it is time to stop.

        The timeout is enforced here, because the driver's calls to Ray can hang.
        """
        deadline = time.monotonic() + self._config.timeout
        if not self._wait_connected(deadline):
            return None
        self._may_leave_actors = self._config.detached
        # By this later deadline, a driver that is not stuck has closed its shards and sent a more
        # exact error.
        until = deadline + _STOP_SECONDS + 30
        outcome = self._receive(until, ClusterReady, FolderSeeded)
        self._may_leave_actors &= not isinstance(outcome, FolderSeeded)
        return outcome if isinstance(outcome, ClusterReady | FolderSeeded) else None

    def replace(self, ready: ClusterReady) -> bool:
        """Has a new driver adopt the actors of one that has died, once Ray is back.

        It returns False if it is time to stop, and raises if the cluster cannot go on.
        """
        if not self._config.detached:
            raise self._ended("under the cluster")
        config = dataclasses.replace(
            self._config,
            settings=dataclasses.replace(self._config.settings, lost_hosts=0),
            metrics_port=split_address(ready.metrics_address)[1] if ready.metrics_address else None,
            adopts=True,
        )
        deadline, last = time.monotonic() + config.head_seconds, ""
        self._replacing = True
        _say(f"the driver has ended; waiting up to {config.head_seconds:g} s for Ray")
        while True:
            end_descendants()
            try:
                self._check_ray()
                self.channel.close()
                self.channel = _fork(config, None)
                if not self._wait_connected(time.monotonic() + _REJOIN_SECONDS):
                    return False
                if self._receive(time.monotonic() + config.head_seconds, ClusterReady) is None:
                    return False
                self._replacing = False
                _say("a new driver has taken over")
                return True
            except Error as error:
                if isinstance(error, ConflictError) or time.monotonic() > deadline:
                    _say(f"the cluster ends: {error}")
                    raise LaunchError(f"Ray ended under the cluster, and then: {error}") from None
                if last != (reason := str(error).splitlines()[0]):
                    _say(last := reason)
            with contextlib.suppress(TimeoutError):
                self._monitor.wait(until=time.monotonic() + 0.5)
                return False

    def stop(self) -> None:
        """Tells the driver to stop, and waits while the shards take their last snapshots."""
        if self._replacing:
            return
        with contextlib.suppress(OSError, Error):
            self.channel.socket.shutdown(socket.SHUT_WR)
            if self._readable(_STOP_SECONDS) and self.channel.receive(ClusterClosed):
                self._may_leave_actors = False

    def sweep(self) -> None:
        """Ends the detached actors that no driver has closed, if Ray can still be reached."""
        if not self._may_leave_actors:
            return
        end_descendants()
        with contextlib.suppress(Error):
            self._check_ray()
            self.channel = _fork(self._config, None, sweeps=True)
            if self._readable(_REJOIN_SECONDS) and self.channel.receive(RayConnected):
                self._readable(_STOP_SECONDS)

    def _check_ray(self) -> None:
        """Raises unless the head answers and this machine is a node, at less cost than a driver."""
        runtime.probe(str(self._config.ray_address))
        if not discovery.local_heads():
            raise LaunchError("no Ray node runs on this machine")

    def _wait_connected(self, until: float) -> bool:
        if self._receive(until, RayConnected) is None:
            return False
        # The driver waits for this, because two messages in one buffered read would hide the second
        # from `select`.
        self.channel.send(Proceed())
        return True

    def _readable(self, seconds: float) -> bool:
        return bool(select.select([self.channel.socket], [], [], seconds)[0])

    def _receive(self, until: float, *expected: type[M]) -> M | None:
        config = self._config
        try:
            if self._monitor.wait(self.channel, until=until) is None:
                return None
        except TimeoutError:
            ray = f"the Ray at {config.ray_address}" if config.ray_address else "the private Ray"
            raise LaunchError(
                f"{ray} did not answer within {config.timeout:g} s: check it, or raise `timeout`"
            ) from None
        if (message := self.channel.receive(*expected)) is None:
            raise self._ended("while the cluster was starting")
        return message

    def _ended(self, when: str) -> LaunchError:
        """Returns the error for a driver that has died, with the end of its log."""
        tail = self._log.read_text(errors="replace").strip().splitlines()[-15:]
        return LaunchError("\n".join([f"Ray ended {when}. It last said:", *tail]))


def end_descendants() -> None:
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


def _say(text: str) -> None:
    """Writes a line into the supervisor's log."""
    print(time.strftime("%Y-%m-%d %H:%M:%S"), "supervisor:", text, flush=True)


def _fork(config: LaunchConfig, launcher: Channel | None, *, sweeps: bool = False) -> Channel:
    """Forks a driver, and returns the channel to it."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        ours.close()
        _become_driver(config, Channel(theirs), launcher, sweeps)
    theirs.close()
    return Channel(ours)


def _become_driver(
    config: LaunchConfig, supervisor: Channel, launcher: Channel | None, sweeps: bool
) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        # This must come before Ray is imported, which is when it reads its variables.
        runtime.prepare(config)
        from ps.cluster import driver

        if sweeps:
            driver.sweep(config, supervisor)
        else:
            driver.drive(config, supervisor, launcher)
    except Error as error:
        supervisor.send_error(error)
    except BaseException:
        traceback.print_exc()
    finally:
        # If the supervisor was killed, Ray's agents would otherwise stay for a minute.
        end_descendants()
        os._exit(0)
