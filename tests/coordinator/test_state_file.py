"""cluster.json keeps its stored form, and a file of format version 1 opens even in mid-move."""

import json

import numpy as np
import pytest

import ps
from ps.coordinator import catalog_pages
from ps.coordinator.move import FreezePoint, MovePhase
from ps.coordinator.push_summary import PushSummary, applied_by, lost_by
from ps.coordinator.records import CopyRecord, ShardRecord
from ps.coordinator.state import LastCheckpoint, RestoredCheckpoint
from ps.coordinator.state_file import FILE, StateFile, read_state
from ps.protocol.catalog import Progress
from ps.protocol.transport import Endpoint
from ps.storage.fs.documents import read_document, write_document
from tests.simulator.cluster import Cluster
from tests.simulator.disk import Disk
from tests.simulator.world import World
from tests.training import counter, ones

# Commit daf3e14 wrote this in the last phase of a move from 2 shards to 3. Only its names and paths
# have been shortened.
VERSION_1 = json.loads("""{
  "cluster":"3dd3cebd0c2fda9a",
  "layout":{"version":2,"shards":2,"runs":[[0,1366],[1,1365],[0,682],[1,683]]},
  "run":"6f5c","port":25372,"restarts":0,"asked_for":null,
  "entries":[
    {"spec":{"name":"t","kind":"table","shape":[1],"optimizer":{"type":"Sgd","lr":1.0,
      "dedup":"sum","ema":null,"first_step":1,"momentum":0.0,"nesterov":false,"fold_rate":false,
      "schedule":null,"lars":null},"init":{"type":"Zeros"},"seed":0,"dtype":"float32",
      "min_count":1,"max_age":null,"max_rows":null,"evict":"lru","counters":16777216},"home":-1},
    {"spec":{"name":"w","kind":"parameter","shape":[2],"optimizer":{"type":"Storm","lr":1.0,
      "dedup":"sum","ema":null,"first_step":1,"momentum":10.0,"beta":0.1,"grad_sq_init":0.01,
      "schedule":null,"lars":null}},"home":0}],
  "seats":[
    {"issued":1,"epoch":1,"endpoint":["127.0.0.1:34631","127.0.0.1:32861","a"],
      "has_state":true,"starts":1},
    {"issued":1,"epoch":1,"endpoint":["127.0.0.1:46215","127.0.0.1:39707","b"],
      "has_state":true,"starts":1},
    {"issued":3,"epoch":3,"endpoint":["127.0.0.1:33495","127.0.0.1:44031","c"],
      "has_state":true,"starts":1}],
  "serial":0,"era":2,
  "restored":{"path":"/first","id":"62810103f10408ed"},
  "checkpoint":{"path":"/second","created":1798557758.4422724},
  "move":{"phase":"commit","target":{"version":3,"shards":3,"runs":[[0,1366],[1,1365],[2,1365]]},
    "homes":{"t":-1,"w":0},"cut":{"worker":[2,[0,1]]},
    "progress":{"t":{"step":2,"sum":null,"sparse":true},
      "w":{"step":2,"sum":4.010000228881836,"sparse":false}},
    "round":0,"abandoned":false},
  "cuts":{"1":{"worker":[1,[0,1,2]]}},"retired":[]
}""")

STARTED = {"phase", "target", "homes", "attempt"}
FROZEN = STARTED | {"cut", "progress", "round", "rollbacks"}
MOVE_KEYS = {
    "start": STARTED,
    "freeze": STARTED,
    "thaw": STARTED,
    "copy": FROZEN,
    "commit": FROZEN | {"abandoned"},
}
VERSION_1_PHASES = ["start", "freeze", "copy", "commit"]


def in_phase(data, phase):
    move = {key: value for key, value in data["move"].items() if key in MOVE_KEYS[phase]}
    return data | {"move": move | {"phase": phase}}


def folder_with(data):
    folder = Disk().folder("/state")
    write_document(folder, FILE, "cluster", data)
    return folder


def rewritten(data):
    folder = folder_with(data)
    StateFile(folder, read_state(folder)).update()
    return folder


def test_version_1_reads_as_it_was_meant():
    state = read_state(folder_with(VERSION_1))
    assert (state.checkpoint_generation, state.creating, state.running_shards) == (2, None, 3)
    assert {name: entry.home for name, entry in state.entries.items()} == {"t": -1, "w": 0}
    endpoint = Endpoint("127.0.0.1:33495", "127.0.0.1:44031", "c")
    assert state.shard_record(2) == ShardRecord(3, 3, endpoint, True, 1, (CopyRecord(),))
    assert state.restored == RestoredCheckpoint("/first", "62810103f10408ed")
    assert state.checkpoint == LastCheckpoint("/second", 1798557758.4422724)
    progress = {"t": Progress(2, None, True), "w": Progress(2, 4.010000228881836, False)}
    pushes = {"worker": PushSummary(2, (0, 1), None)}
    assert state.move.freeze_point == FreezePoint(pushes, progress, 0, ())
    assert applied_by(state.push_summaries, 1, "worker", 1) == (0, 1, 2)
    assert applied_by(state.push_summaries, 1, "worker", 2) == ()
    assert lost_by(state.push_summaries, 1, "worker", [1, 1, 1]) is None  # It has no counts.


@pytest.mark.parametrize("phase", VERSION_1_PHASES)
def test_version_1_survives_being_written_again(phase):
    data = in_phase(VERSION_1, phase)
    state = read_state(folder_with(data))
    assert (state.move.phase, state.move.attempt) == (MovePhase(phase), 0)
    assert read_state(rewritten(data)) == state


@pytest.mark.parametrize("phase", MOVE_KEYS)
def test_version_2_is_written_as_it_was_read(phase):
    pushes = {"worker": [2, [1], [[0, 1, 0], [1, 2, 1]]]}
    move = {"attempt": 7, "cut": pushes, "rollbacks": [0, 1], "abandoned": True}
    data = VERSION_1 | {
        "asked_for": 4,
        "creating": 6,
        "move": VERSION_1["move"] | move,
        "cuts": VERSION_1["cuts"] | {"2": pushes},
        "retired": [5],
        "pages": [],
    }
    data = in_phase(data, phase)
    written = read_document(rewritten(data), FILE, "cluster")
    for old, new in zip(data.pop("seats"), written.pop("seats"), strict=True):
        assert new.items() >= old.items() and len(new["copies"]) == 1
    assert written == data


@pytest.mark.parametrize(
    "data",
    [
        {key: value for key, value in VERSION_1.items() if key != "seats"},
        VERSION_1 | {"move": VERSION_1["move"] | {"phase": "later"}},
        VERSION_1 | {"move": in_phase(VERSION_1, "start")["move"] | {"phase": "copy"}},
        VERSION_1 | {"cuts": {"1": {"worker": 1}}},
    ],
)
def test_a_malformed_file_is_refused_by_name(data):
    with pytest.raises(ps.StorageError, match=r"/state/cluster\.json is damaged"):
        read_state(folder_with(data))


@pytest.mark.parametrize("phase", VERSION_1_PHASES)
def test_a_coordinator_carries_on_a_move_of_version_1(phase, monkeypatch):
    world, update, ids, interrupted = World(0), StateFile.update, np.arange(50), []

    def die_and_leave_version_1(state_file, **changes):
        state = update(state_file, **changes)
        if state.move and state.move.phase == phase and not interrupted:
            folder = world.disk.folder("/state")
            data = read_document(folder, FILE, "cluster")
            move = {key: value for key, value in data["move"].items() if key in VERSION_1["move"]}
            if "cut" in move:
                move["cut"] = {client: summary[:2] for client, summary in move["cut"].items()}
            old = {key: data[key] for key in VERSION_1} | {"move": move}
            write_document(folder, FILE, "cluster", old)
            interrupted.append(phase)
            world.scheduler.kill(world.scheduler.process)
        return state

    def story():
        catalog_pages.PAGE_ENTRIES = 32  # Version 1 has no pages. The world puts the value back.
        client = Cluster(world, "run", 2, "/state").connect("worker")
        client.create_parameter("w", [0.0], optimizer=ps.Sgd(lr=1.0))
        counter(client)
        client.push(ones(ids) | {"w": [-1.0]})
        client.scale(3)
        client.push(ones(ids) | {"w": [-1.0]})
        status = client.status()
        assert (status["restarts"], status["map_version"], len(status["shards"])) == (1, 2, 3)
        assert (client.pull("w"), client.state("w")["step"]) == (2, 2)
        assert (client.pull("count", ids) == 2).all()

    monkeypatch.setattr(StateFile, "update", die_and_leave_version_1)
    world.run(story)
