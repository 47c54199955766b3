"""Reads the options of `ps.launch` from the YAML file that `--config` names."""

import contextlib
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args, get_type_hints

from ps.cluster.launcher import launch
from ps.errors import InvalidError
from ps.tls import Tls
from ps.transport.security.tokens import token_in

if TYPE_CHECKING:
    import yaml

_TOKEN_FILES = {"token_file": "token", "read_token_file": "read_token"}
_PATHS = ("state_dir", "restore", "checkpoint_root", "checkpoint_dir", *_TOKEN_FILES)
_TLS_PATHS = ("ca", "cert", "key")
_TLS_KEYS = (*_TLS_PATHS, "mutual", "server_name")
_NUMBERS = {
    name for name, kind in get_type_hints(launch).items() if {int, float} & {kind, *get_args(kind)}
}
_VARIABLE = re.compile(r"\$\{\w+\}|^\$\w+(/|$)")


def read_config(path: Path) -> dict[str, Any]:
    """Returns the file's options as arguments for `ps.launch`.

    Relative paths start at the file's own folder. `token_file` and `read_token_file` name files
    with the tokens.
    """
    options = _resolve_paths(_load(path), _PATHS, path)
    for key, option in _TOKEN_FILES.items():
        if (token_file := options.pop(key, None)) is not None:
            if option in options:
                raise InvalidError(f"{path} has both {option} and {key}; keep one")
            options[option] = token_in(token_file, f"the {key} of {path}")
    if (tls := options.get("tls")) is not None:
        if not isinstance(tls, dict) or any(key not in _TLS_KEYS for key in tls):
            raise InvalidError(f"tls in {path} takes only the keys {', '.join(_TLS_KEYS)}")
        options["tls"] = Tls(**_resolve_paths(tls, _TLS_PATHS, path))
    return options


def _load(path: Path) -> dict[str, Any]:
    import yaml

    try:
        text = path.read_bytes()
        yaml.safe_load(text)  # This only refuses tags and keys that are not plain data.
        root = yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise InvalidError(f"cannot read {path}: {error.strerror}") from None
    except yaml.reader.ReaderError:
        raise InvalidError(f"{path} is not text in UTF-8; save it in that encoding") from None
    # The error's own text is not shown, because it quotes the line, which may hold a token.
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise InvalidError(
            f"{path}{where} is not valid YAML; write `option: value` with plain spaces and no "
            "tabs, and put quotes around a value that has punctuation"
        ) from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InvalidError(f"{path} must hold lines of the form `option: value`")
    return _mapping(root, path, nested=False)


def _mapping(node: "yaml.MappingNode", path: Path, *, nested: bool) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in node.value:
        name = key.value
        if name in options:
            raise InvalidError(f"{path} sets {name} more than once")
        if value.id == "mapping" and not nested:
            options[name] = _mapping(value, path, nested=True)
        elif value.id == "sequence":
            options[name] = [_scalar(name, item, path) for item in value.value]
        else:
            options[name] = _scalar(name, value, path)
    return options


def _scalar(name: str, node: "yaml.Node", path: Path) -> Any:
    """Converts a value to the type that its option takes.

    YAML's own guesses would read the port 07400 as octal 3840, and a token of digits as a number.
    """
    import yaml

    text, where = node.value, f"{path}, line {node.start_mark.line + 1}: {name}"
    if not isinstance(text, str):
        raise InvalidError(f"{where} takes a single value here")
    if not text:
        raise InvalidError(f"{where} has no value; give one, or remove the line")
    if _VARIABLE.search(text):
        raise InvalidError(f"{where} names a variable, but none is expanded; write the value out")
    if node.tag.endswith(":null"):
        return None
    if name == "mutual":
        return yaml.SafeLoader.bool_values.get(text.lower(), text)
    for kind in (int, float) if name in _NUMBERS else ():
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def _resolve_paths(options: dict[str, Any], keys: tuple[str, ...], config: Path) -> dict[str, Any]:
    """Returns the options with the relative paths among `keys` joined to the file's folder."""
    return options | {
        key: str(config.parent / value)
        for key in keys
        if isinstance(value := options.get(key), str)
        and "://" not in value
        and not value.startswith("~")
    }
