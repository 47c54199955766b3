"""Tells a client the map, the shards and its namespace's part of the catalog."""

import json
from dataclasses import replace
from itertools import islice

from ps.coordinator.state import ClusterState
from ps.optim.data import as_first_released
from ps.protocol.dropped import barred, plain_version, stamped
from ps.protocol.v1 import ps_pb2
from ps.protocol.v1.ps_pb2 import Request
from ps.protocol.view import View

_PAGE = 1000  # The most parameters in one `View`, so that it fits in a frame.


def describe(state: ClusterState, known: View, request: Request) -> ps_pb2.View:
    layout, asked = state.layout, request.describe
    entries, version = state.namespaces.get(request.namespace, {}), layout.version
    if not (request.revision or request.namespace):
        version = stamped(version, state.dropped, asked.known_version)
        hidden = barred(state.dropped, asked.known_version)
        entries = {name: entry for name, entry in entries.items() if name not in hidden}
    current = plain_version(asked.known_version) == layout.version
    first = min(asked.known_parameters, len(entries)) if current else 0
    view = ps_pb2.View(
        cluster=state.cluster,
        namespace=request.namespace,
        map_version=version,
        owners=layout.owners,
        first_parameter=first,
        parameter_count=len(entries),
    )
    for (address, tcp, local), epoch, failure, message in known.shards[: layout.shards]:
        view.shards.add(
            address=address, tcp=tcp, local=local, epoch=epoch, failure=failure, message=message
        )
    for entry in islice(entries.values(), first, first + _PAGE):
        spec = entry.spec
        if request.revision:
            data = spec.to_json()
        else:
            optimizer = spec.optimizer and as_first_released(spec.optimizer)
            data = replace(spec, optimizer=optimizer).declaration()
        view.parameters.add(
            spec=json.dumps(data), home=entry.home, created=entry.created, restored=entry.restored
        )
    return view
