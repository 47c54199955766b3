"""`shardwell serve` in processes of its own, which are killed and frozen."""

import contextlib
import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import ps
from tests import training
from tests.cluster.support import SHARDWELL, kill_shard, last_json, shardwell, started
from tests.cluster.test_metrics import scrape
from tests.serving.support import assert_caught_up, weights
from tests.training import IDS


@contextlib.contextmanager
def serving(*words):
    with started(*SHARDWELL, "serve", *words, "--json") as process:
        yield process, json.loads(process.stdout.readline())["address"]


@pytest.mark.ray
def test_after_deletions_eviction_kills_and_scaling_it_equals_the_cluster(tmp_path):
    up = last_json(shardwell("up", "--shards", 2, "--state-dir", tmp_path, "--json"))
    token, follow = Path(up["read_token_file"]).read_text(), ("--interval", 0.05)
    with contextlib.ExitStack() as stack:
        stack.callback(shardwell, "down", "--state-dir", tmp_path, "--no-save")
        client = stack.enter_context(ps.connect(up["address"]))
        training.create(client)
        first, a = stack.enter_context(serving("--state-dir", tmp_path, *follow))
        follow += "--follow", up["address"], "--token-file", up["read_token_file"]
        second, b = stack.enter_context(serving(*follow))
        reader = stack.enter_context(ps.connect([a, b], token=token))

        training.train(client, range(6))
        client.delete("adam", IDS[::3])
        kill_shard(client, 1)
        training.train(client, range(6, 9))
        client.scale(3)
        client.alter("each", max_rows=60)
        training.train(client, range(9, 12))
        assert sum(shard["evicted_rows"] for shard in client.status()["shards"]) > 0
        assert_caught_up(reader, client)

        first.kill()
        training.train(client, range(12, 14))
        assert_caught_up(reader, client)
        assert reader.status()["address"] == b

        stack.enter_context(serving(*follow, "--port", a.rpartition(":")[2]))
        second.send_signal(signal.SIGSTOP)
        training.train(client, range(14, 16))
        client.delete("half", IDS[::2])
        assert weights(reader) and reader.status()["address"] == a
        assert_caught_up(reader, client)
        second.send_signal(signal.SIGCONT)
        with ps.connect(b, token=token) as thawed:
            assert_caught_up(thawed, client)

        assert scrape(up["metrics_address"], token)[0] == 200
        with ps.connect(up["address"], token=token) as direct, pytest.raises(ps.AuthError):
            direct.scale(1)
        assert (
            "a model server in float32 that follows" in shardwell("status", "--address", b).stdout
        )


def test_it_serves_a_checkpoint_with_no_ray_and_stops_on_sigterm(saved, tmp_path):
    (file := tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    with serving(saved, "--token-file", file, "--names", "adam,lars", "--mmap") as (
        process,
        address,
    ):
        with ps.connect(address, token="secret") as reader:
            assert [*reader.parameters()] == ["adam", "lars"]
            assert reader.pull("adam", IDS).tobytes() == ps.load(saved).pull("adam", IDS).tobytes()
        mapped = [region.path for region in psutil.Process(process.pid).memory_maps()]
        assert not any("/ray/" in path or "/torch/" in path for path in mapped)
        shown = shardwell("status", "--address", address, "--check").stdout
        assert f"serves {saved}" in shown and "adam" in shown
        assert "is a model server" in shardwell("down", "--address", address, code=2).stderr
        process.terminate()
        assert process.wait(30) == 0
    with pytest.raises(subprocess.CalledProcessError, match="exit status 2"):
        subprocess.run([*SHARDWELL, "serve"], check=True, capture_output=True)
