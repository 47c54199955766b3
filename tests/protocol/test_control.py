"""Control messages are a stored format, because shards log them."""

import json

import numpy as np
import pytest

import ps
from ps.arrays import NO_BYTES
from ps.layout import Layout
from ps.protocol import control, moves
from ps.protocol.catalog import Entry, Progress
from ps.protocol.messages import from_payload, to_payload
from ps.protocol.spec import Spec
from ps.protocol.v1.ps_pb2 import Control, Request

SPEC = Spec(name="t", is_table=True, shape=(3,), optimizer=ps.Adagrad(lr=0.1))
LAYOUT = {"version": 2, "shards": 2, "runs": [[0, 2048], [1, 2048]]}
EVEN = Layout(2, 2, Layout.even(2).owners)

# Each message with its action, its arguments and its payload as a version 1 log has them.
VERSION_1 = [
    (control.DropStore(4), "undo", {"serial": 4}, None),
    (moves.Freeze(1), "freeze", {"version": 1}, None),
    (moves.Thaw(1), "thaw", {"version": 1}, None),
    (
        control.BeginSave("a", 3, "/saved"),
        "save",
        {"id": "a", "era": 3, "path": "/saved", "base": None},
        None,
    ),
    (
        control.BeginSave("a", 3, "/saved", "/base", 2),
        "save",
        {"id": "a", "era": 3, "path": "/saved", "base": "/base", "base_era": 2},
        None,
    ),
    (
        moves.PrepareMove(1, EVEN, [Entry(SPEC, -1)]),
        "prepare",
        {"version": 1, "target": LAYOUT},
        [{"spec": SPEC.to_json(), "home": -1}],
    ),
    (
        moves.CommitMove(1, EVEN, False, 3, 7, progress={"t": Progress(5, None, True)}),
        "commit",
        {"version": 1, "layout": LAYOUT, "abandoned": False, "era": 3, "round": 7},
        {"t": {"step": 5, "sum": None, "sparse": True}},
    ),
]


@pytest.mark.parametrize(("message", "action", "arguments", "data"), VERSION_1)
def test_a_message_keeps_its_stored_form(message, action, arguments, data):
    payload = NO_BYTES if data is None else to_payload(data)
    stored = Control(action=action, arguments=json.dumps(arguments))
    assert control.decode(stored, payload) == message
    body, payload, _ = message.encode()
    written = Request.FromString(body).control
    assert written.action == action and json.loads(written.arguments).items() >= arguments.items()
    assert data is None or from_payload(payload) == data
    assert control.decode(written, payload) == message


def test_rows_are_not_copied_on_either_side():
    data = np.arange(24, dtype=np.uint8)
    body, payload, _ = control.CreateStore(1, 2, SPEC, -1, 1, data).encode()
    message = control.decode(Request.FromString(body).control, payload)
    assert message.data is data and (message.serial, message.spec) == (2, SPEC)


def test_an_unknown_action_is_named():
    with pytest.raises(ps.InvalidError, match="no control action 'explode'"):
        control.decode(Control(action="explode", arguments="{}"), NO_BYTES)
