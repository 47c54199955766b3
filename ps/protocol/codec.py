"""Turns typed messages and records into JSON data and back.

A record is a dataclass whose fields are its JSON keys. Unknown keys are ignored and a missing key
takes the field's default, so a field that a later format adds needs a default. A class with a
`from_json` method, such as `Spec`, chooses its own form.
"""

from typing import Annotated, Any, TypeVar

from cattrs import override
from cattrs.preconf.json import make_converter

from ps.protocol.v1.ps_pb2 import Decision

_T = TypeVar("_T")

# The number of a cluster's attempt to save a checkpoint. Its JSON key is "era".
CheckpointGeneration = Annotated[int, override(rename="era")]
Omittable = Annotated[_T, override(omit_if_default=True)]  # A default value is not written.

_converter = make_converter(detailed_validation=False)
_converter.register_structure_hook_func(
    lambda kind: hasattr(kind, "from_json"), lambda data, kind: kind.from_json(data)
)
_converter.register_unstructure_hook_func(
    lambda kind: hasattr(kind, "from_json"), lambda value: value.to_json()
)
_converter.register_structure_hook(Decision, lambda data, _: Decision(**data))
_converter.register_unstructure_hook(
    Decision, lambda d: {"round": d.round, "clients": d.clients[:], "numbers": d.numbers[:]}
)


def to_data(value: object, kind: Any = None) -> Any:
    """Returns `value` as data for `json.dumps`. `kind` is its type, if that is a generic one."""
    return _converter.unstructure(value, kind)


def from_data(data: Any, kind: type[_T]) -> _T:
    """The inverse of `to_data`. Malformed data raises `KeyError`, `TypeError` or `ValueError`."""
    return _converter.structure(data, kind)
