"""Tells a client the map, the shards and its namespace's part of the catalog."""

from ps.coordinator.state import ClusterState
from ps.protocol.dropped import barred, plain_version, stamped
from ps.protocol.v1 import ps_pb2
from ps.protocol.v1.ps_pb2 import Request
from ps.protocol.view import View, add_entries, add_shards


def describe(state: ClusterState, known: View, request: Request) -> ps_pb2.View:
    layout, asked = state.layout, request.describe
    entries, version = state.namespaces.get(request.namespace, {}), layout.version
    if not (request.revision or request.namespace):
        version = stamped(version, state.dropped, asked.known_version)
        hidden = barred(state.dropped, asked.known_version)
        entries = {name: entry for name, entry in entries.items() if name not in hidden}
    view = ps_pb2.View(
        cluster=state.cluster,
        namespace=request.namespace,
        map_version=version,
        owners=layout.owners,
    )
    add_shards(view, known.shards[: layout.shards])
    add_entries(view, entries, request, plain_version(asked.known_version) == layout.version)
    return view
