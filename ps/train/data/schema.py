"""Which columns a model reads, and how."""

from dataclasses import asdict, dataclass
from typing import Any

from ps.errors import StorageError

# The version covers the fields below, the hash of ids and the transform of numbers.
VERSION = 2
_SINCE_VERSION_2 = ("more_labels", "weight")


@dataclass(frozen=True)
class Schema:
    """The role of each column. It is stored with a model, so that later files are read alike.

    Names are normalised and sorted, so the order of a file's columns does not matter.
    """

    label: str
    categorical: tuple[str, ...]
    numeric: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    multi: tuple[str, ...] = ()
    """The categorical columns that `multi_separator` splits, besides `|`."""
    multi_separator: str = ","
    weighted: bool = False
    """Whether the columns are made of libSVM's index:value pairs."""
    more_labels: tuple[str, ...] = ()
    """The labels after the first, in the user's order."""
    weight: str | None = None
    """The column that says how much each row counts."""

    @property
    def labels(self) -> tuple[str, ...]:
        return self.label, *self.more_labels

    @property
    def features(self) -> tuple[str, ...]:
        return self.categorical + self.numeric

    def separator(self, column: str) -> str:
        return self.multi_separator if column in self.multi else "|"

    def describe(self) -> list[tuple[str, str]]:
        """Each column's name and how it is read."""
        return [
            *((name, "label") for name in self.labels),
            *([(self.weight, "the row's weight")] if self.weight else []),
            *((name, self._describe_ids(name)) for name in self.categorical),
            *(
                (name, "numeric, on a log scale; empty, NA and NaN count as 0")
                for name in self.numeric
            ),
            *((name, "ignored") for name in self.ignored),
        ]

    def _describe_ids(self, column: str) -> str:
        if self.weighted:
            return "categorical, weighted by its values"
        if column in self.multi:
            return f"categorical, several values split at '|' and {self.multi_separator!r}"
        return "categorical"

    def to_json(self) -> dict[str, Any]:
        fields = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        if self.more_labels or self.weight:
            return {"version": VERSION, **fields}
        return {"version": 1} | {k: v for k, v in fields.items() if k not in _SINCE_VERSION_2}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Schema":
        try:
            fields: dict[str, Any] = {
                k: tuple(v) if isinstance(v, list) else v for k, v in data.items()
            }
            if (version := fields.pop("version")) not in range(1, VERSION + 1):
                raise StorageError(
                    f"the model's columns are stored in version {version}, and this Shardwell "
                    f"reads up to version {VERSION}; upgrade Shardwell"
                )
            return cls(**fields)
        except (AttributeError, KeyError, TypeError) as error:
            raise StorageError(f"the model's list of columns is damaged: {error!r}") from None
