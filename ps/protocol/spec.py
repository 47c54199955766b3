"""What a table or parameter is, as declared when it was created."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import xxhash

from ps import limits
from ps.arrays import Floats, Ints
from ps.errors import InvalidError
from ps.kernels.backend import WEIGHTS
from ps.optim import Optimizer
from ps.optim.data import optimizer_from_json, to_json
from ps.optim.fields import FLOAT_MAX
from ps.optim.initializers import Initializer, Normal, initializer_from_json
from ps.protocol.namespaces import qualify
from ps.slices import as_choice, as_integer

DEFAULT_INIT = Normal(std=0.01)
DEFAULT_COUNTERS = 1 << 24
SOURCES = ("weights", "ema", "teacher")
# With fewer counters, `ps.kernels.index.admission` would halve a bucket's counts before any id's
# could reach `min_count`.
_COUNTERS_PER_COUNT = 1 << 15
_TABLE_OPTIONS = ("seed", "dtype", "min_count", "max_age", "max_rows", "evict", "counters")
HISTORY = ("namespace", "origin", "dormant")  # The cluster sets these; no user declares them.


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The declaration of a table or parameter. It is checked when it is made, and is immutable."""

    name: str
    is_table: bool
    shape: tuple[int, ...]  # For a table, this is the shape of one row.
    optimizer: Optimizer | None
    namespace: str = ""
    origin: str = ""  # The name that it was created with, if a restore has given it another.
    # The last optimizer that was enabled, if `optimizer` is not. Its state is kept for a thaw.
    dormant: Optimizer | None = None
    # The remaining fields are for tables alone, and `Client.create_table` documents them.
    init: Initializer = DEFAULT_INIT
    seed: int = 0
    dtype: str = "float32"
    min_count: int = 1
    max_age: int | None = None
    max_rows: int | None = None
    evict: str = "lru"
    counters: int = DEFAULT_COUNTERS

    def __post_init__(self) -> None:
        check_name(self.name)
        if not (self.optimizer is None or isinstance(self.optimizer, Optimizer)):
            raise InvalidError(
                f"the optimizer of {self.name!r} must be one such as ps.Adagrad(lr=0.05), "
                f"not {self.optimizer!r}"
            )
        if self.is_table:
            self._check_table()
            return
        if len(self.shape) > 32 or 0 in self.shape:
            raise InvalidError(f"{self.name!r} cannot have the shape {self.shape}")
        for size in self.shape:
            as_integer(size, f"each dimension of {self.name!r}", 1, 2**40)

    def _check_table(self) -> None:
        if len(self.shape) != 1:
            raise InvalidError(f"the shape of table {self.name!r} must be [dim]")
        dim = as_integer(self.shape[0], f"dim of {self.name!r}", 1, limits.ROW_WIDTH)
        object.__setattr__(self, "shape", (dim,))
        if not isinstance(self.init, Initializer):
            raise InvalidError(
                f"init of {self.name!r} must be one such as ps.Normal(std=0.01), not {self.init!r}"
            )
        as_choice(self.dtype, f"dtype of {self.name!r}", ("float32", "bfloat16"))
        as_choice(self.evict, f"evict of {self.name!r}", ("lru", "lfu"))
        for option, low, high in (
            ("seed", -(2**63), 2**64 - 1),
            ("min_count", 1, 255),
            ("counters", 1 << 18, 1 << 36),
            ("max_age", 1, 2**36),
            ("max_rows", 1, 2**62),
        ):
            value = getattr(self, option)
            if value is not None or not option.startswith("max_"):
                what = f"{option} of {self.name!r}"
                object.__setattr__(self, option, as_integer(value, what, low, high))
        if self.counters < (least := self.min_count * _COUNTERS_PER_COUNT):
            raise InvalidError(
                f"min_count={self.min_count} of {self.name!r} needs counters of at least {least}, "
                f"not {self.counters}"
            )
        if self.optimizer and (reason := self.optimizer.refusal(True)):
            raise InvalidError(f"table {self.name!r} takes only sparse gradients, but {reason}")

    @cached_property
    def qualified_name(self) -> str:
        return qualify(self.namespace, self.name)

    @cached_property
    def state_optimizer(self) -> Optimizer | None:
        """The optimizer whose state and averages are stored, if any is."""
        return self.optimizer if self.optimizer and self.optimizer.enabled else self.dormant

    @cached_property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape if self.is_table else self.shape[1:]

    @cached_property
    def width(self) -> int:
        return math.prod(self.row_shape)

    @cached_property
    def rows(self) -> int:
        """The number of rows of a fixed-shape parameter, or 0 for a table."""
        return 0 if self.is_table else math.prod(self.shape[:1])

    @cached_property
    def ndim(self) -> int:
        return 2 if self.is_table else len(self.shape)

    @cached_property
    def key(self) -> int:
        """The seed of the initial rows and of stochastic rounding, which depends on the name."""
        name = self.origin or self.name
        digest = xxhash.xxh3_64_digest(name.encode(), seed=self.seed % 2**64)
        return int.from_bytes(digest, signed=True)

    @cached_property
    def averages(self) -> tuple[str, ...]:
        """The columns that hold moving averages of the weights."""
        if (optimizer := self.state_optimizer) is None:
            return ()
        dense = () if self.is_table else optimizer.averages(False)
        return tuple(dict.fromkeys(dense + optimizer.averages(True)))

    def keep(self, column: str, first: Ints | int, last: int, started: int) -> Floats | float:
        """`Optimizer.keep`, for an optimizer whose state was begun after step `started`."""
        assert self.state_optimizer
        return self.state_optimizer.keep(column, first - started, last - started)

    def averages_otherwise_than(self, other: "Spec") -> bool:
        """Returns whether the two differ in the averages that they keep, or in how."""
        mine, theirs = self.state_optimizer, other.state_optimizer
        if self.averages != other.averages or not (self.averages and mine and theirs):
            return self.averages != other.averages
        return (mine.ema, mine.first_step) != (theirs.ema, theirs.first_step)

    @cached_property
    def columns(self) -> dict[str, int]:
        """The width of everything that is stored per row."""
        optimizer = self.state_optimizer
        state = optimizer.state(self.width, self.is_table) if optimizer else {}
        return {WEIGHTS: self.width, **state, **dict.fromkeys(self.averages, self.width)}

    @cached_property
    def initial_state(self) -> dict[str, float]:
        """The value at which each column of the optimizer's state starts."""
        given = self.state_optimizer.initial_state if self.state_optimizer else {}
        state = (column for column in self.columns if column not in (WEIGHTS, *self.averages))
        return {column: given.get(column, 0.0) for column in state}

    @cached_property
    def symbols(self) -> dict[str, str]:
        """The column behind each symbol in the formula of a table's optimizer."""
        return self.state_optimizer.symbols(True) if self.state_optimizer else {}

    @cached_property
    def per_row(self) -> tuple[str, ...]:
        """The columns that have a single number for a row of any width."""
        state = self.state_optimizer.state(2, self.is_table) if self.state_optimizer else {}
        return tuple(column for column, width in state.items() if width == 1)

    @cached_property
    def row_bytes(self) -> int:
        """The memory that one row takes in all its columns."""
        return 4 * sum(self.columns.values()) - 2 * self.width * (self.dtype == "bfloat16")

    @property
    def rows_in_a_piece(self) -> int:
        """The rows in each piece of a first value that is too large for one message."""
        return max(limits.PIECE_BYTES // (4 * self.width + 8 * self.is_table), 1)

    @cached_property
    def initial_sum(self) -> float | None:
        """The start of STORM's sum over the whole parameter, or None for any other optimizer."""
        return self.optimizer.initial_sum if self.optimizer else None

    @property
    def largest_weight(self) -> float:
        return 3.38e38 if self.dtype == "bfloat16" else FLOAT_MAX

    @property
    def may_split(self) -> bool:
        """Whether a fixed-shape parameter may be spread. Norms, sums and averages prevent that."""
        norms = self.optimizer is not None and self.optimizer.needs_norms(False)
        return not (norms or self.averages or self.initial_sum is not None)

    def check_gradient(self, sparse: bool) -> Optimizer:
        """Returns the optimizer, or raises unless it takes this kind of gradient."""
        if self.optimizer is None:
            raise InvalidError(
                f"{self.name!r} has no optimizer, so it takes no gradients; "
                f"client.alter({self.name!r}, optimizer=...) thaws it"
            )
        if self.is_table and not sparse:
            raise InvalidError(f"{self.name!r} is a table: push a ps.GradientSlice(ids, values)")
        if reason := self.optimizer.refusal(sparse):
            kind = "sparse" if sparse else "dense"
            raise InvalidError(f"{self.name!r} cannot take a {kind} gradient: {reason}")
        return self.optimizer

    def column_of(self, source: str) -> str:
        """Returns the column that a pull from that source reads."""
        if as_choice(source, "source", SOURCES) == "weights":
            return WEIGHTS
        if source not in self.averages:
            example = "ps.Ema(0.999)" if source == "ema" else "ps.Ema(0.999, teacher=0.99)"
            raise InvalidError(
                f"{self.name!r} keeps no {source}; that takes an optimizer with a positive lr and "
                f"one such as ema={example}"
            )
        return source

    def check_table(self, call: str) -> None:
        if not self.is_table:
            raise InvalidError(
                f"{call} is for tables, and {self.name!r} is a parameter, whose rows always exist"
            )

    def moved(self, namespace: str, name: str | None = None) -> "Spec":
        """Returns the same declaration in another place. Its initial rows stay as they are."""
        name, origin = self.name if name is None else name, self.origin or self.name
        keeps_origin = self.is_table and origin != name
        return replace(self, namespace=namespace, name=name, origin=origin * keeps_origin)

    def declaration(self) -> dict[str, Any]:
        """Returns what users declare of it, as JSON data."""
        data = {
            "name": self.name,
            "kind": "table" if self.is_table else "parameter",
            "shape": list(self.shape),
            "optimizer": self.optimizer and to_json(self.optimizer),
        }
        if self.is_table:
            data["init"] = self.init.to_json()
            data.update({option: getattr(self, option) for option in _TABLE_OPTIONS})
        return data

    def to_json(self) -> dict[str, Any]:
        values = self.namespace, self.origin, self.dormant and to_json(self.dormant)
        return self.declaration() | {k: v for k, v in zip(HISTORY, values, strict=True) if v}

    @classmethod
    def from_json(cls, data: Any) -> "Spec":
        if not isinstance(data, dict) or not isinstance(data.get("shape"), list):
            raise InvalidError('a spec must be an object with "name", "kind" and a list "shape"')
        is_table = as_choice(data.get("kind"), "kind", ("table", "parameter")) == "table"
        known = {"name", "kind", "shape", "optimizer", *HISTORY}
        if unknown := data.keys() - known - ({"init", *_TABLE_OPTIONS} if is_table else set()):
            raise InvalidError(f"a {data['kind']} has no option {sorted(unknown)[0]!r}")
        optimizer, dormant = data.get("optimizer"), data.get("dormant")
        return cls(
            name=data.get("name", ""),
            is_table=is_table,
            shape=tuple(data["shape"]),
            optimizer=None if optimizer is None else optimizer_from_json(optimizer),
            namespace=str(data.get("namespace", "")),
            origin=str(data.get("origin", "")),
            dormant=None if dormant is None else optimizer_from_json(dormant),
            init=initializer_from_json(data["init"]) if "init" in data else DEFAULT_INIT,
            **{option: data[option] for option in _TABLE_OPTIONS if option in data},
        )


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not name:
        raise InvalidError(f"a name must be a string that is not empty, not {name!r}")
    try:
        length = len(name.encode())
    except UnicodeEncodeError as error:
        raise InvalidError(f"the name {name!r} is not valid Unicode") from error
    if length > limits.NAME_LENGTH:
        raise InvalidError(
            f"the name {name[:40]!r}... has {length} bytes; the limit is {limits.NAME_LENGTH}"
        )
