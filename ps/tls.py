"""`Tls`, the settings that encrypt a cluster's connections, and the checks of their files."""

import os
import ssl
from dataclasses import dataclass
from typing import NoReturn

from ps.errors import InvalidError

_PREFIX = "SHARDWELL_TLS_"
_FILES = ("ca", "cert", "key")
_TEXTS = (*_FILES, "server_name")
_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Encrypts every connection. One value serves a process both as a server and as a client.

    Args:
        ca: PEM file of the authorities to trust; by default, the system's.
        cert: PEM file of this process's certificate chain. A server needs one, and so does a
            client of a server with `mutual`.
        key: PEM file of that certificate's private key, with no passphrase.
        mutual: servers accept only clients whose certificate `ca` has signed.
        server_name: the name to expect in servers' certificates, instead of their addresses.
    """

    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    mutual: bool = False
    server_name: str | None = None

    def __post_init__(self) -> None:
        for name in _FILES:
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, _readable(name, path))
        if not isinstance(self.mutual, bool):
            raise InvalidError(f"Tls: mutual must be True or False, not {self.mutual!r}")
        if self.server_name is not None and not _is_name(self.server_name):
            raise InvalidError(f"Tls: server_name must be a host name, not {self.server_name!r}")
        if (self.cert is None) != (self.key is None):
            raise InvalidError("Tls: cert and key belong together; give both or neither")
        if self.mutual and (self.ca is None or self.cert is None):
            raise InvalidError("Tls: mutual=True needs ca, cert and key")
        _check_contents(self)

    @classmethod
    def from_environment(cls) -> "Tls | None":
        """Read `SHARDWELL_TLS_CA`, `_CERT`, `_KEY`, `_MUTUAL` and `_SERVER_NAME`.

        Any of them that is not empty turns TLS on, so `_MUTUAL=0` alone stands for `Tls()`.
        """
        ca, cert, key, name = (os.environ.get(_PREFIX + field.upper()) or None for field in _TEXTS)
        mutual = os.environ.get(_PREFIX + "MUTUAL", "").strip().lower()
        if mutual not in _YES + _NO:
            raise InvalidError(f"{_PREFIX}MUTUAL must be 1 or 0, not {mutual!r}")
        if not (ca or cert or key or name or mutual):
            return None
        return cls(ca=ca, cert=cert, key=key, mutual=mutual in _YES, server_name=name)

    def environment(self) -> dict[str, str]:
        """Return the variables from which `from_environment` rebuilds these settings."""
        values = {field: getattr(self, field) or "" for field in _TEXTS}
        values["mutual"] = "1" if self.mutual else "0"
        return {_PREFIX + field.upper(): value for field, value in values.items()}


def check_tls(tls: object) -> Tls | None:
    if not isinstance(tls, Tls | None):
        raise InvalidError(f"tls must be a ps.Tls or None, not {type(tls).__name__}")
    return tls


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isascii() and name.split() == [name]


def _readable(name: str, path: object) -> str:
    # Contents given in place of a path may be a private key, which no message may repeat.
    if not isinstance(path, str | os.PathLike) or "-----BEGIN" in str(path):
        raise InvalidError(f"Tls: {name} must be the path of a PEM file")
    absolute = os.path.abspath(os.path.expanduser(os.fsdecode(path)))
    try:
        open(absolute, "rb").close()
    except (OSError, ValueError) as error:
        raise InvalidError(f"Tls: cannot read the {name} file: {error}") from None
    return absolute


def _check_contents(tls: Tls) -> None:
    """Load the files, whose faults gRPC would report only as a port that it cannot open."""

    def no_passphrase() -> NoReturn:
        raise InvalidError(f"Tls: the key {tls.key} has a passphrase; give one that has none")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for name, path in (("ca", tls.ca), ("cert", tls.cert)):
        try:
            if path:
                context.load_verify_locations(path)
        except ssl.SSLError:
            raise InvalidError(f"Tls: the {name} file {path} holds no PEM certificate") from None
    try:
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password=no_passphrase)
    except ssl.SSLError as error:
        raise InvalidError(
            f"Tls: the key file {tls.key} is not a usable PEM key for the certificate {tls.cert}"
            f" ({error.reason or 'no key found'})"
        ) from None
