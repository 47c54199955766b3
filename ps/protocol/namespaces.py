"""Namespaces, each of which has its own names, group of workers and checkpoints.

Inside the cluster the default namespace is the empty string. Users know it as "default".
"""

import re
from typing import Any

from ps.errors import InvalidError

DEFAULT = "default"
# A restore fills its stores here while training goes on. No request can name this namespace.
STAGING = "~"
_VALID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")


def as_namespace(given: Any) -> str:
    """Checks a namespace as users write it, and returns it as the cluster does."""
    if not (isinstance(given, str) and _VALID.fullmatch(given)):
        raise InvalidError(
            "a namespace has 1 to 63 letters, digits, dots, underscores or hyphens, and starts "
            f"with a letter or digit; {given!r:.80} does not"
        )
    return "" if given == DEFAULT else given


def check_namespace(namespace: str) -> str:
    """Returns the namespace of a request, or raises `InvalidError`."""
    if namespace and not as_namespace(namespace):
        raise InvalidError("a request names the default namespace by leaving the field empty")
    return namespace


def qualify(namespace: str, name: str) -> str:
    """Returns the key of a name wherever several namespaces meet, as in a shard's snapshot.

    A name of the default namespace could equal another's key, so a lookup must also compare the
    namespace of what it finds.
    """
    return f"\0{namespace}\0{name}" if namespace else name
