"""Local paths and fsspec URLs, as text."""

import os
import posixpath
import re
from urllib.parse import unquote

from ps.errors import InvalidError

# The periodic checkpoints of any namespace but the default are in a folder that starts with this.
NAMESPACE_FOLDER = "namespace-"
_LOCAL_SCHEMES = ("file://", "local://")


def is_url(path: str) -> bool:
    return "://" in path and not path.startswith(("/", *_LOCAL_SCHEMES))


def as_path(value: object, name: str = "path") -> str:
    """Checks a user's argument, and returns it as text that a message can carry."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidError(f"{name} must be a path, as a string or a pathlib.Path, not {value!r}")
    try:
        text.encode()
    except UnicodeError:
        raise InvalidError(f"{name} {text!r} is not valid UTF-8; choose another name") from None
    return text


def absolute(path: str) -> str:
    """Returns the one spelling of `path` that has no `..`, symbolic link or trailing slash."""
    if not path or "\0" in path:
        raise InvalidError(f"{path!r} is not a path; give a folder or an fsspec URL")
    if is_url(path):
        scheme, _, rest = path.rpartition("://")
        return f"{scheme}://{posixpath.normpath(rest) if rest else ''}"
    if path.startswith(_LOCAL_SCHEMES):
        path = path.partition("://")[2]
    try:
        return os.path.realpath(os.path.expanduser(path))
    except UnicodeError:
        raise InvalidError(f"{path!r} cannot be encoded as a file name") from None


def join(folder: str, path: str) -> str:
    """Returns `path` as seen from `folder`. An absolute path or a URL stands for itself."""
    return path if "://" in path else posixpath.join(folder, path)


def relative(path: str, folder: str) -> str:
    """Undoes `join` for absolute paths. Across stores, `path` stays as it is."""
    if _store(path) != _store(folder):
        return path
    return posixpath.relpath("/" + path.rpartition("://")[2], "/" + folder.rpartition("://")[2])


def resolve(path: str, root: str | None) -> str:
    """Makes a client's `path` absolute. It must lie in `root`, unless that is None."""
    if root is None or not path:
        return absolute(path)
    root = absolute(root)
    found = absolute(join(root, path))
    inside = found == root or found.startswith(root if root.endswith("/") else root + "/")
    # fsspec reads "::" as a chain of file systems, and some stores decode "%2e%2e" themselves.
    rest = unquote(found.removeprefix(root)).replace("\\", "/")
    if not inside or "::" in rest or (is_url(root) and ".." in rest.split("/")):
        raise InvalidError(
            f"{path!r} is outside the checkpoint root {root}; give a path below that root"
        )
    return found


def _store(path: str) -> tuple[str, str] | None:
    """Returns a URL's scheme and its host or bucket, or None for a local path."""
    if not is_url(path):
        return None
    scheme, _, rest = path.rpartition("://")
    return scheme, rest.partition("/")[0]


def shard_folder(index: int, copy: int = 0) -> str:
    """Returns the name of the folder that a copy of a shard has in the state folder."""
    return f"shard-{index:04}.{copy}" if copy else f"shard-{index:04}"


def copy_of_folder(name: str) -> tuple[int, int] | None:
    """The inverse of `shard_folder`. Returns None for any other name."""
    match = re.fullmatch(r"shard-(\d{4})(?:\.([1-9]\d{0,17}))?", name, re.ASCII)
    return (int(match[1]), int(match[2] or 0)) if match else None
