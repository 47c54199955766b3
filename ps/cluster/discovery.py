"""Finds the Ray that `ray_address="auto"` means.

Ray's own search takes any node of this machine, even that of another launch's private Ray.
"""

import os
from pathlib import Path

import psutil

from ps.cluster.launch_config import SCRATCH_NAME
from ps.errors import InvalidError, LaunchError
from ps.transport.addresses import join_address, split_address


def find_head() -> str:
    """Returns RAY_ADDRESS, or else the head of this machine's Ray, as HOST:PORT."""
    if (named := os.environ.get("RAY_ADDRESS") or "auto") != "auto":
        try:
            return join_address(*split_address(named))
        except InvalidError as error:
            raise InvalidError(
                f'ray_address="auto" follows RAY_ADDRESS, which must name a Ray head, but {error}'
            ) from None
    heads = local_heads()
    if (latest := _last_started()) in heads:
        return latest
    if not heads:
        raise LaunchError(
            'ray_address="auto" finds no Ray node on this machine that it may join: start one, '
            "or leave out ray_address for a private Ray"
        )
    if len(heads) > 1:
        raise LaunchError(
            f'ray_address="auto" finds several Rays on this machine, at {" and ".join(heads)}: '
            "give the address of one"
        )
    return heads[0]


def local_heads() -> list[str]:
    """Returns the head addresses of the Ray nodes on this machine, except for private Rays."""
    heads = set()
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "raylet":
            flags = dict(word.partition("=")[::2] for word in process.info["cmdline"] or ())
            private = SCRATCH_NAME.fullmatch(os.path.basename(flags.get("--temp_dir", "")))
            if "--gcs-address" in flags and not private:
                heads.add(flags["--gcs-address"])
    return sorted(heads)


def _last_started() -> str:
    """Returns the address that the last `ray start` recorded, even if that Ray has been killed."""
    temp = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    try:
        return Path(temp, "ray", "ray_current_cluster").read_text().strip()
    except (OSError, ValueError):
        return ""
