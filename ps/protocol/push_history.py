"""Which pushes a shard has applied. It is stored with the rows, so the two always agree."""

from typing import Any, NamedTuple

COORDINATOR = "the coordinator"  # It has this name when it acts as a client.
_CLIENTS = 100_000  # Beyond so many, those that have been silent longest are forgotten.


class Receipt(NamedTuple):
    """What a shard remembers of a client's latest push."""

    number: int
    pushes: int  # The client has had so many pushes acknowledged here, under this map.
    lost: int  # So many of those turned out to be missing when this one came.
    stepped: tuple[str, ...]  # It advanced the step counts of these names.


def missing(receipt: Receipt | None, acknowledged: int) -> int:
    """Returns how many of a client's acknowledged pushes a shard with that receipt has lost."""
    if receipt is None:
        return acknowledged
    # A count that is ahead includes a push whose answer, with its loss, the client never got.
    return receipt.lost if receipt.pushes > acknowledged else acknowledged - receipt.pushes


class PushHistory:
    """A receipt for each client, from which a shard tells a repeated push from a new one."""

    def __init__(self) -> None:
        self._receipts: dict[str, Receipt] = {}

    def duplicate(self, client: str, number: int) -> Receipt | None:
        receipt = self._receipts.get(client)
        return receipt if receipt and number <= receipt.number else None

    def record(
        self, client: str, number: int, acknowledged: int, stepped: tuple[str, ...]
    ) -> Receipt:
        """Records an asynchronous push. The shard takes over the client's count."""
        lost = missing(self._receipts.get(client), acknowledged)
        return self._keep(client, Receipt(number, acknowledged + 1, lost, stepped))

    def count(self, client: str, number: int) -> None:
        """Records a deletion, or a push that a round has applied. The shard keeps its own count."""
        last = self._receipts.get(client) or Receipt(0, 0, 0, ())
        self._keep(client, Receipt(max(number, last.number), last.pushes + 1, 0, ()))

    def lost_before_last(self, client: str) -> int:
        """Returns how many of a client's pushes were missing when its latest one came."""
        return self._receipts[client].lost

    def audit(self, client: str, acknowledged: int) -> int:
        """Returns how many of so many acknowledged pushes are missing now."""
        return missing(self._receipts.get(client), acknowledged)

    def _keep(self, client: str, receipt: Receipt) -> Receipt:
        self._receipts.pop(client, None)
        self._receipts[client] = receipt
        if len(self._receipts) > _CLIENTS:
            del self._receipts[next(iter(self._receipts))]
        return receipt

    def to_json(self) -> dict[str, Any]:
        """Most clients push the same names, so each list of names is stored once."""
        lists: dict[tuple[str, ...], int] = {}
        receipts = {
            client: [*receipt[:3], lists.setdefault(receipt.stepped, len(lists))]
            for client, receipt in self._receipts.items()
        }
        return {"receipts": receipts, "names": [list(names) for names in lists]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "PushHistory":
        history, lists = cls(), [tuple(names) for names in data["names"]]
        for client, (number, pushes, lost, names) in data["receipts"].items():
            history._receipts[client] = Receipt(number, pushes, lost, lists[names])
        return history

    def receipts(self) -> dict[str, Receipt]:
        return self._receipts
