"""The options of a launch, as arguments and in a file. Nothing here starts a process."""

import importlib.util
import inspect
import json
import subprocess
import sys

import numpy as np
import pytest

import ps
from ps.cli import options
from ps.cluster.launch_config import LaunchConfig
from ps.cluster.launcher import resolve_config
from ps.errors import DeviceError, InvalidError

JOINED = {"ray_address": "127.0.0.1:6379"}


@pytest.fixture(autouse=True)
def no_processes(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"shards": 0}, "shards must be from 1 to 1,024, not 0"),
        ({"shards": 1025}, "shards must be from 1 to 1,024, not 1025"),
        ({"shards": 2.0}, "shards must be an integer"),
        ({"shards": True}, "shards must be an integer"),
        ({"replicas": 0}, "replicas must be from 1 to 3, not 0"),
        ({"replicas": 4}, "replicas must be from 1 to 3, not 4"),
        ({"replicas": 2, "min_replicas": 3}, "min_replicas=3 must not exceed replicas=2"),
        ({"lost_hosts": -1}, "lost_hosts must be from 0 to"),
        ({"device": "gpu"}, "device must be one of 'cpu', 'numpy', 'cuda'"),
        ({"device": ["cpu"]}, "1 devices for 2 shards"),
        ({"device": ["cpu", None]}, "device must be one of"),
        ({"durability": "always"}, "durability must be one of 'checkpoint', 'log', 'fsync'"),
        ({"state_dir": __file__}, "state_dir must be a folder"),
        ({"state_dir": "s3://bucket/state"}, "mounted file system"),
        ({"state_dir": ""}, "state_dir must be a path"),
        ({"restore": 7}, "restore must be a path"),
        ({"ray_address": "ray://127.0.0.1:10001"}, "leave out the scheme"),
        ({"ray_address": "127.0.0.1"}, "ray_address must be a Ray head"),
        ({"token": ""}, "token"),
        ({"token": "two words"}, "token"),
        ({"tls": {"cert": "a"}}, "tls must be a ps.Tls"),
        ({"tls": ps.Tls()}, "needs cert and key"),
        ({"host": "0.0.0.0"}, "what workers dial"),
        ({"host": 5}, "host must be an address of this machine"),
        ({"host": "127.0.0.1", **JOINED}, "leave out host"),
        ({"port": 65536}, "port must be from 0 to 65,535"),
        ({"port": 7400, "metrics_port": 7400}, "must differ"),
        ({"checkpoint_every": 60}, "needs a checkpoint_dir or a state_dir"),
        ({"checkpoint_every": 0}, "checkpoint_every must be between"),
        ({"checkpoint_keep": 0}, "checkpoint_keep must be from 1 to"),
        ({"snapshot_every": float("nan")}, "snapshot_every must be between"),
        ({"memory_limit": "lots"}, 'a size such as "8GiB"'),
        ({"memory_limit": float("inf")}, "memory_limit must be an integer"),
        ({"threads": 0}, "threads must be from 1 to"),
        ({"worker_timeout": "30"}, "worker_timeout must be a number"),
        ({"nodes": 2}, "needs ray_address"),
        ({"cpus_per_shard": -1}, "cpus_per_shard must be between"),
        ({"cpus_per_shard": 1.5}, "cpus_per_shard above 1 must be whole"),
        ({"gpus_per_shard": 2}, "gpus_per_shard must be between"),
        ({"timeout": float("inf")}, "timeout must be between"),
    ],
)
def test_a_bad_option_is_refused_before_anything_starts(bad, words):
    with pytest.raises(InvalidError, match=words):
        ps.launch(**{"shards": 2} | bad)


def test_a_missing_cupy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert importlib.util.find_spec("cupy") is None
    with pytest.raises(DeviceError, match="cuda12 or cuda13"):
        ps.launch(2, device=["cpu", "cuda"])


@pytest.mark.parametrize(
    ("given", "size"),
    [(5000, 5000), (2e9, 2 * 10**9), ("1.5 GiB", 3 << 29), ("8gb", 8 * 10**9), ("8Gi", 8 << 30)],
)
def test_sizes(given, size):
    assert resolve_config({"memory_limit": given}).settings.memory_limit == size


def test_a_launch_config_has_absolute_paths_and_survives_json(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {
        "shards": np.int64(2),
        "state_dir": "a",
        "restore": "memory://b",
        "checkpoint_every": 5,
    }
    config = resolve_config(given)
    assert (config.settings.state_dir, config.settings.restore) == (f"{tmp_path}/a", "memory://b")
    assert config.settings.checkpoint_dir == f"{tmp_path}/a/checkpoints"
    assert LaunchConfig.from_json(json.loads(json.dumps(config.to_json()))) == config
    assert config.settings.token not in repr(config)
    assert list(tmp_path.iterdir()) == []


def test_only_a_private_cluster_may_save_anywhere(tmp_path):
    assert resolve_config({"state_dir": tmp_path}).settings.checkpoint_root is None
    joined = resolve_config({"state_dir": tmp_path, **JOINED})
    assert joined.settings.checkpoint_root == f"{tmp_path}/checkpoints"


def test_the_token_is_the_one_that_clients_will_present(monkeypatch):
    monkeypatch.delenv("SHARDWELL_TOKEN", raising=False)
    assert resolve_config({}).settings.token != resolve_config({}).settings.token
    monkeypatch.setenv("SHARDWELL_TOKEN", "from-the-environment")
    assert resolve_config({}).settings.token == "from-the-environment"


def test_every_option_is_documented():
    for name in inspect.signature(ps.launch).parameters:
        assert f"    {name}: " in ps.launch.__doc__


def test_a_config_file_yields_to_flags_and_anchors_its_paths(tmp_path):
    (tmp_path / "secret").write_text("hunter2\n")
    file = tmp_path / "cluster.yaml"
    file.write_text("\ufeffshards: 3\r\nstate_dir: state\r\ntoken_file: secret\r\nport: 7400\r\n")
    flags = {"config": file, "shards": 2, "device": "cpu, numpy", "port": None}
    config = options.launch_config(flags, port=1, metrics_port=2)
    assert (config.shards, config.devices, config.metrics_port) == (2, ["cpu", "numpy"], 2)
    assert (config.settings.state_dir, config.settings.port) == (f"{tmp_path}/state", 7400)
    assert config.settings.token == "hunter2"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("shard: 2", "unknown option shard; the options are shards, "),
        ("5: 2", "unknown option 5"),
        ("shards: 2\nshards: 3", "sets shards more than once"),
        ("- shards", "lines of the form"),
        ("port: 1\ntoken: hunter2: x", "line 2 is not valid YAML"),
        ("token: !!python/name:os.getcwd hunter2", "not valid YAML"),
        ("tls: {certificate: a}", "takes only the keys ca, cert"),
        ("tls: {cert: a, key: b}", "cannot read the cert file"),
        ("token: hunter2\ntoken_file: b", "both token and token_file"),
        ("token_file: absent", "cannot read the token_file"),
        ("token_file: cluster.yaml", "token_file of .*no spaces"),
        ("tls: {mutual: true, mutual: false}", "sets mutual more than once"),
        ("tls:\n\tca: a", "line 2 is not valid YAML.*no tabs"),
        ("tls: &loop {ca: *loop}", "ca takes a single value"),
        ("port: 1\ntls:\n#  cert: a", "line 2: tls has no value"),
        ("token_file:", "token_file has no value"),
        ("token: ${hunter2}", "token names a variable"),
        ("state_dir: $HOME/state", "state_dir names a variable"),
        ("checkpoint_every: 1:30", "checkpoint_every must be a number, not '1:30'"),
        ("shards: 2.5", "shards must be an integer"),
        ("state_dir: caf\udce9", "not text in UTF-8"),
    ],
)
def test_a_bad_config_file_is_refused_without_quoting_a_token(tmp_path, text, words):
    (tmp_path / "cluster.yaml").write_text(text, errors="surrogateescape")
    with pytest.raises(InvalidError, match=words) as refusal:
        options.launch_config({"config": tmp_path / "cluster.yaml"})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("port: 07400", "port", 7400),
        ("port: '7400'", "port", 7400),
        ("snapshot_every: 1e3", "snapshot_every", 1000),
        ("memory_limit: 8e9", "memory_limit", 8 * 10**9),
        ("memory_limit: 2 kB", "memory_limit", 2000),
        ("token: 0012345", "token", "0012345"),
        ("token: no", "token", "no"),
        ("token_file: marked", "token", "hunter2"),
        ("state_dir: 2026-12-25", "state_dir", "{}/2026-12-25"),
        ("restore: null", "restore", None),
        ("shards: 2\ndevice: cpu, numpy", "devices", ["cpu", "numpy"]),
        ("shards: 2\ndevice: [cpu, numpy]", "devices", ["cpu", "numpy"]),
    ],
)
def test_a_value_in_a_config_file_has_its_option_s_type(tmp_path, text, name, value):
    (tmp_path / "marked").write_text("\ufeffhunter2\r\n")
    (tmp_path / "cluster.yaml").write_text(text)
    config = options.launch_config({"config": tmp_path / "cluster.yaml"})
    expected = value.format(tmp_path) if isinstance(value, str) else value
    assert (vars(config) | vars(config.settings))[name] == expected


@pytest.mark.parametrize(("text", "mutual"), [("true", True), ("Yes", True), ("'false'", False)])
def test_mutual_in_a_config_file(tmp_path, tls, text, mutual):
    file = tmp_path / "cluster.yaml"
    file.write_text(f"tls: {{ca: {tls.ca}, cert: {tls.cert}, key: {tls.key}, mutual: {text}}}")
    assert options.launch_config({"config": file}).settings.tls.mutual is mutual
