"""What a user can say about their files."""

import codecs
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ps.errors import InvalidError

FORMATS = ("csv", "tsv", "criteo", "parquet", "libsvm", "libfm")
DEFAULT_LABEL = "label"

_SPELLED = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_DECLARED_TYPE = re.compile(r":(token|float)(_seq)?$")


def column_name(text: str) -> str:
    """The one spelling of a column's name. Ids are hashed with it, so it may never change."""
    name = unicodedata.normalize("NFKC", text).replace("\ufeff", "").casefold().strip()
    return re.sub(r"[\s-]+", "_", _DECLARED_TYPE.sub("", name).strip())


def natural_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sorted, with c2 before c10."""
    return tuple(sorted(names, key=lambda name: (re.sub("[0-9]+", _padded, name), name)))


def _padded(digits: re.Match[str]) -> str:
    return digits[0].zfill(20)


@dataclass(frozen=True)
class ReadOptions:
    """How to read files. What is left as None is found out from each file.

    Columns that are not named here are categorical. In all of those, `|` separates values.
    """

    label: str = DEFAULT_LABEL
    """The column to predict, or several with commas between them."""
    numeric: Sequence[str] = ()
    multi: Sequence[str] = ()
    """Columns in which `multi_separator` separates values too."""
    ignore: Sequence[str] = ()
    format: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    columns: Sequence[str] = ()
    """The names of the columns, for files with no header."""
    multi_separator: str = ","
    quotes: bool = True
    """Whether `"` encloses a value. If not, it is a character like any other."""
    shuffle_rows: int = 2**18
    """How many rows are shuffled in memory at a time, by all workers together."""
    weight: str | None = None
    """The column that says how much each row counts."""
    group: str | None = None
    """Files that are read with a given schema also yield each row's value of this column."""
    labels: tuple[str, ...] = field(init=False)
    """The parts of `label`."""

    def __post_init__(self) -> None:
        settled: dict[str, object] = {"label": column_name(self.label)}
        settled["labels"] = tuple(map(column_name, self.label.split(",")))
        for option in ("weight", "group"):
            if (name := getattr(self, option)) is not None:
                settled[option] = column_name(name)
        for option in ("numeric", "multi", "ignore", "columns"):
            names = getattr(self, option)
            settled[option] = tuple(map(column_name, [names] if isinstance(names, str) else names))
        for option in ("delimiter", "multi_separator"):
            settled[option] = _character(option, getattr(self, option))
        if self.encoding is not None:
            settled["encoding"] = _codec(self.encoding)
        if self.format is not None:
            settled["format"] = self.format.lower()
        for option, value in settled.items():
            object.__setattr__(self, option, value)
        self._check()

    def _check(self) -> None:
        for flag, name in (("label", self.label), ("weight", self.weight), ("gauc", self.group)):
            if name == "":
                raise InvalidError(f"--{flag} must name a column")
        if self.format not in (None, *FORMATS):
            raise InvalidError(f"--format must be one of {', '.join(FORMATS)}, not {self.format!r}")
        if self.decimal not in (None, ".", ","):
            raise InvalidError(f"--decimal must be '.' or ',', not {self.decimal!r}")
        if self.shuffle_rows < 1:
            raise InvalidError(f"--shuffle-rows must be at least 1, not {self.shuffle_rows}")
        roles = dict.fromkeys((self.label, *self.labels), "label")
        named = {option: getattr(self, option) for option in ("numeric", "multi", "ignore")}
        for option, names in (named | {"weight": [self.weight] if self.weight else []}).items():
            for name in names:
                if roles.setdefault(name, option) != option:
                    raise InvalidError(
                        f"column {name!r} is named by both --{roles[name]} and --{option}; keep one"
                    )


def _character(option: str, given: str | None) -> str | None:
    if given is None:
        return None
    character = _SPELLED.get(given.lower(), given)
    if len(character) != 1 or not character.isascii() or character in '"\r\n\0':
        raise InvalidError(
            f"--{option.replace('_', '-')} must be one ASCII character other than a quote or a "
            f"line end, or 'tab' or 'space', not {given!r}"
        )
    return character


def _codec(name: str) -> str:
    """Python's own name for the codec. A byte order mark is always dropped, so -sig is too."""
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        raise InvalidError(
            f"--encoding {name!r} is unknown; examples are utf-8, utf-16, cp1252 and shift_jis"
        ) from None
    return codecs.lookup(name).name.removesuffix("-sig")
