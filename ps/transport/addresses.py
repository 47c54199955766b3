"""Addresses of the form `host:port`, with IPv6 hosts in brackets."""

import ipaddress
import re

from ps.errors import InvalidError

_ADDRESS = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[\w.-]+)):(?P<port>\d{1,5})", re.ASCII)


def split_address(text: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
    if match is None:
        hint = "; leave out the scheme" if "://" in str(text) else ""
        raise InvalidError(
            f"the address {text!r} is not host:port, such as 10.0.0.5:7400 or [::1]:7400{hint}"
        )
    host, port = match["v6"] or match["name"], int(match["port"])
    if not 0 < port < 65536:
        raise InvalidError(f"the port in the address {text!r} must be from 1 to 65535")
    try:
        if match["v6"]:
            ipaddress.IPv6Address(host)
        host.encode("idna")  # what the resolver would refuse with a UnicodeError
    except ValueError:
        raise InvalidError(f"the address {text!r} has no valid host") from None
    return host, port


def join_address(host: str, port: int) -> str:
    bare = host.strip("[]")
    return f"[{bare}]:{port}" if ":" in bare else f"{bare}:{port}"
