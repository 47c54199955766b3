"""Compiled loops that find duplicate ids and divide ids and bags among shards.

The loops check no index, and some work on raw addresses. Other packages use them through `Route`,
`ShardedBags` and the functions of `bags`, which first check the type, contiguity and
size of every array, and keep it alive while its address is in use. `buffers` and `route_loops` are
for this package alone.
"""
