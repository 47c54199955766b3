"""Decides whether bags travel as partial bags, with a row for each, or as a list of their ids.

A *partial bag* has those ids of one bag that lie on one shard.
"""

from ps import limits
from ps.bags import Bags
from ps.kernels.routing.rules import BucketOwners
from ps.kernels.routing.sharded_bags import BagSurvey, ShardedBags, expected_partial_bags
from ps.protocol.payloads import BagKeys
from ps.protocol.v1.ps_pb2 import Parts


def shard_if_smaller(
    bags: Bags, owners: BucketOwners, width: int, merged: bool
) -> ShardedBags | None:
    """Returns the bags divided among the shards, or None if listing their rows takes fewer bytes.

    A list has a row for each distinct id if duplicates are `merged`, and else one for each id.
    """
    count, partial_bags = len(bags.ids), expected_partial_bags(bags.bounds, owners.layout.shards)
    size = count * (8 if bags.weights is None else 12) + partial_bags * (4 * width + 4)
    break_even = size / (4 * width + 8)  # So many listed rows take as many bytes.
    if break_even >= count or count >= limits.BAG_IDS:
        return None
    survey = BagSurvey(owners, bags, break_even)
    return None if merged and survey.has_few_ids else ShardedBags(survey)


def add_bags(parts: Parts, name: str, bags: ShardedBags, shard: int) -> BagKeys:
    """Declares a shard's partial bags in a message's `parts`, and returns the keys to send."""
    ids, sizes, weights = bags.keys[shard]
    parts.bags.add(name=name, ids=len(ids), bags=len(sizes), weighted=weights is not None)
    return BagKeys(ids, sizes, weights)
