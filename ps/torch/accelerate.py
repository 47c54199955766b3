"""Makes Accelerate's `save_state` and `load_state` cover the rows too.

ps.torch.accelerate.register(accelerator, client)
"""

import os
from typing import Any

from ps.client.client import Client
from ps.errors import InvalidError
from ps.storage.fs.paths import absolute

__all__ = ["register"]

_FOLDER = "shardwell"


def register(accelerator: Any, client: Client) -> None:
    """Has each state keep the client's namespace in its subfolder `shardwell`, and restore it."""
    if not isinstance(client, Client):
        raise InvalidError(f"give a client from ps.connect, not {type(client).__name__}")

    def save(_models: object, _weights: object, folder: str) -> None:
        if accelerator.is_main_process:
            client.save(absolute(os.path.join(folder, _FOLDER)))

    def load(_models: object, folder: str) -> None:
        try:
            if accelerator.is_main_process:
                client.restore(absolute(os.path.join(folder, _FOLDER)))
        finally:
            accelerator.wait_for_everyone()
        if not accelerator.is_main_process:
            client._catalog.follow_restore()

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
