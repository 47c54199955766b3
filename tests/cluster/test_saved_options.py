"""What a state folder keeps from one launch to the next. Nothing here starts Ray."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import ps
from ps.cli import options
from ps.cluster import launcher, saved_options
from ps.coordinator.move import Move, MovePhase
from ps.coordinator.state import RestoredCheckpoint
from ps.coordinator.state_file import StateFile, read_state
from ps.errors import InvalidError, StorageError
from ps.layout import Layout
from ps.storage.fs.opener import open_folder
from tests.cluster.support import wait_until
from tests.local import LocalCluster
from tests.shared import ROOT

FIXTURE = Path(__file__).parent / "fixtures/options-v1" / saved_options.FILE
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
REPLICATED = {"replicas": 3, "min_replicas": 2}  # These came after the fixture was written.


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
    """`ps.launch`, which here only stores the options as the driver does, and returns them."""

    def supervisor(config, resolve_again):
        saved_options.store(
            config.settings.state_dir, json.loads(json.dumps(config.options_to_save))
        )
        return config

    def launch(*shards, state_dir=state, **given):
        caplog.clear()
        config = ps.launch(*shards, state_dir=state_dir, **given)
        facts = vars(config) | vars(config.settings) | {"device": config.devices}
        return SimpleNamespace(**facts, said="\n".join(caplog.messages))

    monkeypatch.setattr(launcher, "SupervisorProcess", supervisor)
    monkeypatch.setattr(launcher, "Cluster", lambda config: config)
    return launch


def values(config):
    return {name: getattr(config, name) for name in ("shards", *saved_options.SAVED_NAMES)}


def test_every_option_is_either_kept_or_for_one_launch():
    once = {
        "state_dir",
        "ray_address",
        "nodes",
        "host",
        "restore",
        "token",
        "read_token",
        "timeout",
        "lost_hosts",
    }
    assert (
        {"shards", "tls", *CHANGED, *REPLICATED}
        == {"shards", *saved_options.SAVED_NAMES}
        == set(launcher.DEFAULTS) - once
    )


def test_the_options_last_through_any_number_of_launches_and_are_named(launch, tls):
    first = launch(2, tls=tls, **CHANGED, **REPLICATED)
    for _ in range(2):
        again = launch()
        assert values(again) == values(first)
        assert all(f" {name}=" in again.said for name in values(first))


@pytest.mark.parametrize("name", saved_options.SAVED_NAMES)
def test_an_option_that_is_given_wins_even_with_its_default_value(launch, tls, name):
    replicated = {"replicas": 3} if name == "replicas" else REPLICATED
    before = values(launch(2, tls=tls, **CHANGED, **replicated))
    changed = values(launch(**{name: launcher.DEFAULTS[name]}))
    assert [each for each in before if changed[each] != before[each]] == [name]
    assert values(again := launch()) == changed and f" {name}=" not in again.said


def test_a_command_ranks_flags_then_its_file_then_the_folder_then_its_defaults(
    launch, state, capsys
):
    launch(durability="fsync", threads=3, checkpoint_keep=9, checkpoint_every=60, metrics_port=7401)
    file = state.with_name("cluster.yaml")
    file.write_text("durability: checkpoint\nthreads: 2\ncheckpoint_every: null")
    flags = {"config": file, "state_dir": state, "durability": "log", "shards": None}
    config = options.launch_config(flags, metrics_port=0, port=7400)
    settings = config.settings
    assert (settings.durability, settings.threads, settings.checkpoint_every) == ("log", 2, None)
    assert (config.shards, config.metrics_port, settings.port) == (2, 7401, 7400)
    assert capsys.readouterr().err == (
        f"shardwell: {state} keeps from its last launch: "
        "shards=2, metrics_port=7401, checkpoint_keep=9\n"
    )


def test_fewer_replicas_than_the_kept_minimum_are_refused(launch):
    launch(lost_hosts=1, **REPLICATED)
    with pytest.raises(InvalidError, match="min_replicas=2 must not exceed replicas=1"):
        launch(replicas=1)
    assert (launch().replicas, launch().lost_hosts) == (3, 0)


def test_only_a_number_of_shards_that_is_given_is_asked_of_the_coordinator(state):
    inherited = launcher.resolve_config({"state_dir": state})
    assert (inherited.shards, inherited.requested_shards) == (2, None)
    assert launcher.resolve_config({"state_dir": state, "shards": 2}).requested_shards == 2


def test_a_list_of_devices_repeats_for_another_number_of_shards(launch):
    launch(device=["numpy", "cpu"])
    assert launch(3).devices == ["numpy", "cpu", "numpy"]
    with pytest.raises(InvalidError, match="shards must be an integer"):
        launch("3")


def test_a_folder_that_was_being_scaled_keeps_the_new_number(launch, state):
    folder = open_folder(str(state))
    StateFile(folder, read_state(folder)).update(move=Move(MovePhase.START, Layout.even(1), {}))
    assert launch().shards == 1


def test_a_first_launch_that_failed_leaves_no_options_unless_it_began_a_restore(launch, state):
    launch(threads=3)
    folder = open_folder(str(state))
    state_file = StateFile(folder, read_state(folder))
    state_file.update(shard_records=(), restored=RestoredCheckpoint("/saved/tuesday", "1"))
    assert (launch().shards, launch().threads) == (2, 3)
    state_file.update(restored=None)
    config = launch()
    assert (config.shards, config.threads, config.said) == (1, None, "")


@pytest.mark.parametrize("url", ["sftp://me:hunter2@store/a", "https://store/a?sig=hunter2"])
def test_no_secret_is_stored_and_what_is_not_kept_is_named(launch, state, tls, url):
    once = {"ray_address": "127.0.0.1:6379", "nodes": 3, "restore": url, "timeout": 5}
    launch(token="hunter2", tls=tls, checkpoint_dir=url, checkpoint_root=url, **once)
    text = (state / saved_options.FILE).read_text()
    assert "hunter2" not in text and "PRIVATE KEY" not in text
    config = launch(checkpoint_root=None)
    assert (config.ray_address, config.nodes, config.restore, config.timeout) == (
        None,
        1,
        None,
        600,
    )
    assert config.token != "hunter2" and config.checkpoint_dir is None
    assert "with ray_address and checkpoint_dir, which it does not keep" in config.said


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
    config = launch(state_dir=copy)
    own = copy / ("checkpoints" if place == "outside" else "hourly")
    assert (config.checkpoint_every, config.checkpoint_dir, config.port) == (60, str(own), 0)
    assert "with port" in config.said
    assert launch().checkpoint_dir == str(state.parent / place)


def test_a_folder_of_the_release_keeps_its_shards_and_says_what_is_unknown(launch, state, tmp_path):
    config = launch()
    assert (config.shards, config.durability, config.checkpoint_every) == (2, "log", None)
    assert 'no record of its earlier options, so this launch has durability="log"' in config.said
    assert "stop without checkpoint_every" in config.said
    assert "no record" not in launch().said
    released = shutil.copytree(ROOT / "tests/fixtures/v1/state", tmp_path / "released")
    config = launch(state_dir=released, durability="fsync")
    assert config.shards == len(list(released.glob("shard-*"))) and "no record" not in config.said


def test_a_folder_that_only_ray_s_user_can_read_is_no_error(launch, state, monkeypatch):
    launch(threads=3)
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root would be let in whatever the mode.
    config = launch()
    assert config.threads is None and f"cannot read {state}, so it keeps no options" in config.said


def test_version_1_is_read_and_written(launch, state):
    given = launcher.resolve_config({"shards": 2, "state_dir": "/absent/state", **CHANGED})
    saved_options.store(str(state), given.options_to_save)
    assert (state / saved_options.FILE).read_text() == FIXTURE.read_text()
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
    (state / saved_options.FILE).write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(StorageError, match=rf"options\.json.*{words}"):
        launch()
