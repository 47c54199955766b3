"""TLS settings."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Paths of PEM files."""

    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    mutual: bool = False
    server_name: str | None = None
