"""Cluster tokens, and the files through which the same user's processes find them."""

import contextlib
import hashlib
import hmac
import ipaddress
import logging
import os
import secrets
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from ps.errors import InvalidError, LaunchError
from ps.transport.addresses import split_address

# This is fixed, as HOME and TMPDIR differ between a user's shell, Ray's processes and batch jobs.
ROOT = Path("/tmp")
_LONGEST = 1024

_log = logging.getLogger(__name__)


def new_token() -> str:
    return secrets.token_hex(32)


def derive_read_token(token: str) -> str:
    """Return the read token that goes with a token, so that the two last equally long.

    The function is slow on purpose, because a reader could otherwise search for a weak token.
    """
    return hashlib.scrypt(token.encode(), salt=b"shardwell read", n=1 << 14, r=8, p=1).hex()[:64]


def bearer(authorization: str, tokens: Iterable[str]) -> str | None:
    """Return the one of the tokens that an Authorization header presents, if any."""
    scheme, _, given = authorization.partition(" ")
    shown = given.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
    return next((token for token in tokens if hmac.compare_digest(shown, token.encode())), None)


def token_in(path: str | os.PathLike[str], what: str) -> str:
    """Return the token in a file that a user has written. An error calls the file `what`."""
    try:
        return check_token(Path(path).expanduser().read_text("utf-8-sig", "replace").strip())
    except (OSError, TypeError, ValueError) as error:
        raise InvalidError(f"cannot read {what}: {error}") from None


def check_token(token: str) -> str:
    """Return the token, or raise `InvalidError` if it could not travel in an HTTP header."""
    if not isinstance(token, str) or not 0 < len(token) <= _LONGEST:
        raise InvalidError(f"a token must be text of 1 to {_LONGEST} characters")
    if not all("!" <= character <= "~" for character in token):
        raise InvalidError("a token must be printable ASCII, with no spaces or line breaks")
    return token


def publish(address: str, token: str) -> None:
    """Store the token of the cluster at `address` where only this user can read it."""
    path = _path(address)
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        _check_private(path.parent)
        descriptor, draft = tempfile.mkstemp(dir=path.parent)
        with open(descriptor, "w") as file:
            file.write(token)
        os.replace(draft, path)
    except OSError as error:
        raise LaunchError(f"cannot store the cluster's token: {error}") from error


def withdraw(address: str) -> None:
    """Remove what `publish` stored, if it is there."""
    path = _path(address)
    with contextlib.suppress(OSError):
        _check_private(path.parent)
        path.unlink()


def find_token(address: str) -> str | None:
    """Return the token that was published for `address`, unless others could reach its file."""
    path = _path(address)
    try:
        _check_private(path.parent)
        _check_private(path)
        return path.read_text("ascii", "replace").strip() or None
    except FileNotFoundError:
        return None
    except OSError as error:
        _log.warning("ignoring the token file for %s: %s", address, error)
        return None


def _path(address: str) -> Path:
    host, port = split_address(address)
    host = "127.0.0.1" if host.lower() == "localhost" else host.lower()
    with contextlib.suppress(ValueError):
        host = ipaddress.ip_address(host).compressed
    return ROOT / f"shardwell-tokens-{os.geteuid()}" / f"{quote(host)}_{port}"


def _check_private(path: Path) -> None:
    info = path.lstat()
    if stat.S_ISLNK(info.st_mode) or info.st_uid != os.geteuid() or info.st_mode & 0o077:
        raise PermissionError(
            f"{path} must belong to this user, be closed to others and be no link; remove it"
        )
