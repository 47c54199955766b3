"""A keeper that serves on a real socket."""

import contextlib

from ps.coordinator.keeper import Keeper
from ps.node.state_dir_lock import StateDirLock
from ps.settings import Settings
from ps.storage.fs.opener import open_folder
from ps.transport.server import Server


class KeeperNode:
    """Hosts a `Keeper`: it locks this host's state folder for the run, and listens."""

    def __init__(self, settings: Settings, *, host: str = "127.0.0.1") -> None:
        with contextlib.ExitStack() as parts:
            parts.callback(StateDirLock(settings.state_dir, settings.run, claim=True).close)
            keeper = Keeper(settings.run, open_folder(settings.state_dir))
            server = Server(
                {settings.token: keeper.handle}, host=host, tls=settings.tls, direct=False
            )
            parts.callback(server.close)
            self.endpoint = server.endpoint
            self._parts = parts.pop_all()

    def close(self) -> None:
        self._parts.close()
