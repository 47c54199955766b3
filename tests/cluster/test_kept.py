"""What a state folder keeps from one launch to the next. Nothing here starts Ray."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import ps
from ps.cli import options
from ps.cluster import kept, launcher
from ps.coordinator.state import Records, read_state
from ps.errors import InvalidError, StorageError
from ps.storage.fs.opener import open_folder
from tests.cluster.support import wait_until
from tests.local import LocalCluster
from tests.shared import ROOT

FIXTURE = Path(__file__).parent / "fixtures/options-v1" / kept.FILE
CHANGED = {
    "device": ["numpy", "cpu"],
    "durability": "fsync",
    "port": 7400,
    "metrics_port": 7401,
    "checkpoint_root": "/saved",
    "checkpoint_dir": "/saved/hourly",
    "checkpoint_every": 3600,
    "checkpoint_keep": 24,
    "snapshot_every": 10,
    "memory_limit": "2GiB",
    "threads": 3,
    "worker_timeout": 90,
    "cpus_per_shard": 2,
    "gpus_per_shard": 0.25,
}


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    """The folder of a cluster that was scaled to two shards, and took periodic checkpoints."""
    folder = tmp_path_factory.mktemp("scaled")
    periodic = {"checkpoint_dir": str(tmp_path_factory.mktemp("saved")), "checkpoint_every": 0.05}
    with LocalCluster(1, state_dir=str(folder), **periodic) as cluster, cluster.connect() as client:
        client.create_table("items", 2, optimizer=ps.Sgd(lr=1.0))
        client.scale(2)
        wait_until(lambda: read_state(open_folder(str(folder))).checkpoint)
    return folder


@pytest.fixture
def state(scaled, tmp_path):
    (tmp_path / "state").mkdir()
    return Path(shutil.copy(scaled / "cluster.json", tmp_path / "state")).parent


@pytest.fixture
def launch(state, monkeypatch, caplog):
    """`ps.launch`, which here only stores the options as the driver does, and returns its plan."""

    def supervisor(plan):
        kept.store(plan.settings.state_dir, json.loads(json.dumps(plan.to_keep)))
        return plan

    def launch(*shards, state_dir=state, **given):
        caplog.clear()
        plan = ps.launch(*shards, state_dir=state_dir, **given)
        facts = vars(plan) | vars(plan.settings) | {"device": plan.devices}
        return SimpleNamespace(**facts, said="\n".join(caplog.messages))

    monkeypatch.setattr(launcher, "Supervisor", supervisor)
    monkeypatch.setattr(launcher, "Cluster", lambda plan: plan)
    return launch


def values(plan):
    return {name: getattr(plan, name) for name in ("shards", *kept.KEPT)}


def test_every_option_is_either_kept_or_for_one_launch():
    once = {"state_dir", "ray_address", "nodes", "host", "restore", "token", "timeout"}
    assert {"shards", "tls", *CHANGED} == {"shards", *kept.KEPT} == set(launcher.DEFAULTS) - once


def test_the_options_last_through_any_number_of_launches_and_are_named(launch, tls):
    first = launch(2, tls=tls, **CHANGED)
    for _ in range(2):
        again = launch()
        assert values(again) == values(first)
        assert all(f" {name}=" in again.said for name in values(first))


@pytest.mark.parametrize("name", kept.KEPT)
def test_an_option_that_is_given_wins_even_with_its_default_value(launch, tls, name):
    before = values(launch(2, tls=tls, **CHANGED))
    changed = values(launch(**{name: launcher.DEFAULTS[name]}))
    assert [each for each in before if changed[each] != before[each]] == [name]
    assert values(again := launch()) == changed and f" {name}=" not in again.said


def test_a_command_ranks_flags_then_its_file_then_the_folder_then_its_defaults(
    launch, state, capsys
):
    launch(durability="fsync", threads=3, checkpoint_keep=9, checkpoint_every=60, metrics_port=7401)
    config = state.with_name("cluster.yaml")
    config.write_text("durability: checkpoint\nthreads: 2\ncheckpoint_every: null")
    flags = {"config": config, "state_dir": state, "durability": "log", "shards": None}
    plan = options.plan(flags, metrics_port=0, port=7400)
    settings = plan.settings
    assert (settings.durability, settings.threads, settings.checkpoint_every) == ("log", 2, None)
    assert (plan.shards, plan.metrics_port, settings.port) == (2, 7401, 7400)
    assert capsys.readouterr().err == (
        f"shardwell: {state} keeps from its last launch: "
        "shards=2, metrics_port=7401, checkpoint_keep=9\n"
    )


def test_a_list_of_devices_repeats_for_another_number_of_shards(launch):
    launch(device=["numpy", "cpu"])
    assert launch(3).devices == ["numpy", "cpu", "numpy"]
    with pytest.raises(InvalidError, match="shards must be an integer"):
        launch("3")


def test_a_folder_that_was_being_scaled_keeps_the_new_number(launch, state):
    folder = open_folder(str(state))
    Records(folder, read_state(folder)).update(move={"target": {"shards": 1}})
    assert launch().shards == 1


def test_a_first_launch_that_failed_leaves_no_options_unless_it_began_a_restore(launch, state):
    launch(threads=3)
    folder = open_folder(str(state))
    records = Records(folder, read_state(folder))
    records.update(seats=(), restored={"path": "/saved/tuesday", "id": "1"})
    assert (launch().shards, launch().threads) == (2, 3)
    records.update(restored=None)
    plan = launch()
    assert (plan.shards, plan.threads, plan.said) == (1, None, "")


@pytest.mark.parametrize("url", ["sftp://me:hunter2@store/a", "https://store/a?sig=hunter2"])
def test_no_secret_is_stored_and_what_is_not_kept_is_named(launch, state, tls, url):
    once = {"ray_address": "127.0.0.1:6379", "nodes": 3, "restore": url, "timeout": 5}
    launch(token="hunter2", tls=tls, checkpoint_dir=url, checkpoint_root=url, **once)
    text = (state / kept.FILE).read_text()
    assert "hunter2" not in text and "PRIVATE KEY" not in text
    plan = launch(checkpoint_root=None)
    assert (plan.ray_address, plan.nodes, plan.restore, plan.timeout) == (None, 1, None, 600)
    assert plan.token != "hunter2" and plan.checkpoint_dir is None
    assert "with ray_address and checkpoint_dir, which it does not keep" in plan.said


def test_tls_from_the_environment_is_kept_and_a_lost_key_does_not_turn_it_off(
    launch, tls, monkeypatch
):
    launch(tls=ps.Tls(cert=tls.cert, key=tls.key))
    with monkeypatch.context() as shell:
        for name, value in tls.environment().items():
            shell.setenv(name, value)
        assert launch().tls == tls
    assert launch().tls == tls
    Path(tls.key).unlink()
    with pytest.raises(InvalidError, match=r"keeps the tls .* cannot read the key file"):
        launch()
    assert launch(tls=None).tls is None


@pytest.mark.parametrize("place", ["state/hourly", "outside"])
def test_a_copy_of_a_folder_leaves_the_original_its_checkpoints_and_ports(launch, state, place):
    launch(checkpoint_every=60, checkpoint_dir=state.parent / place, port=7400)
    copy = shutil.copytree(state, state.with_name("copy"))
    plan = launch(state_dir=copy)
    own = copy / ("checkpoints" if place == "outside" else "hourly")
    assert (plan.checkpoint_every, plan.checkpoint_dir, plan.port) == (60, str(own), 0)
    assert "with port" in plan.said
    assert launch().checkpoint_dir == str(state.parent / place)


def test_a_folder_of_the_release_keeps_its_shards_and_says_what_is_unknown(launch, state, tmp_path):
    plan = launch()
    assert (plan.shards, plan.durability, plan.checkpoint_every) == (2, "log", None)
    assert 'no record of its earlier options, so this launch has durability="log"' in plan.said
    assert "stop without checkpoint_every" in plan.said
    assert "no record" not in launch().said
    released = shutil.copytree(ROOT / "tests/fixtures/v1/state", tmp_path / "released")
    plan = launch(state_dir=released, durability="fsync")
    assert plan.shards == len(list(released.glob("shard-*"))) and "no record" not in plan.said


def test_a_folder_that_only_ray_s_user_can_read_is_no_error(launch, state, monkeypatch):
    launch(threads=3)
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root would be let in whatever the mode.
    plan = launch()
    assert plan.threads is None and f"cannot read {state}, so it keeps no options" in plan.said


def test_version_1_is_read_and_written(launch, state):
    given = launcher.plan_from({"shards": 2, "state_dir": "/absent/state", **CHANGED})
    kept.store(str(state), given.to_keep)
    assert (state / kept.FILE).read_text() == FIXTURE.read_text()
    shutil.copy(FIXTURE, state)
    read = launch(port=7400, metrics_port=7401, checkpoint_dir="/saved/hourly")  # It has moved.
    assert values(read) == values(launch(**CHANGED))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 99', "upgrade"),
        ("fsync", "log", "damaged"),
        ("}", "", "damaged"),
    ],
)
def test_a_newer_or_damaged_file_is_refused_by_name(launch, state, old, new, words):
    (state / kept.FILE).write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(StorageError, match=rf"options\.json.*{words}"):
        launch()
