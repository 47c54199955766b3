"""Several workers that train one PyTorch model."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import ps
from ps.torch import Embedding, Optimizer
from tests.shared import ROOT
from tests.torch.twins import DeepFM, assert_same, batch, loss_of, on_servers, train

WORKER = """
import torch, ps, ps.torch
from tests.torch.twins import DeepFM, batch, loss_of, on_servers

torch.set_num_threads(1)
torch.manual_seed(0)
with ps.connect() as client:
    model = on_servers(DeepFM())
    optimizer = ps.torch.Optimizer(client, model, ps.Adagrad(0.05))
    for step in range(50):
        optimizer.zero_grad()
        loss_of(model, *(part.chunk(4)[client.rank] for part in batch(step))).backward()
        optimizer.step()
"""


def test_four_synchronous_workers_equal_one_with_four_times_the_batch(cluster, client):
    twin = DeepFM()
    model = on_servers(twin)
    common = {"SHARDWELL_ADDRESS": cluster.address, "SHARDWELL_MODE": "sync", "WORLD_SIZE": "4"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER], env=os.environ | common | {"RANK": str(rank)}, cwd=ROOT
        )
        for rank in range(4)
    ]
    try:
        assert [worker.wait(200) for worker in workers] == [0] * 4
    finally:
        for worker in workers:
            worker.kill()
    train(twin, torch.optim.Adagrad(twin.parameters(), 0.05), 50)
    assert_same(client, ps.torch.bind(client, model), twin, atol=1e-4)


def test_a_worker_with_no_gradient_still_takes_part_in_the_round(cluster):
    def work(rank):
        with cluster.connect(mode="sync", rank=rank, workers=2) as client:
            model = torch.nn.Linear(1, 1, bias=False)
            torch.nn.init.zeros_(model.weight)
            optimizer = Optimizer(client, model, ps.Sgd(1.0))
            seen = []
            for _ in range(3):
                optimizer.zero_grad()
                if rank == 0:
                    model.weight.sum().backward()
                optimizer.step()
                seen.append(model.weight.item())
            return seen

    with ThreadPoolExecutor(2) as pool:
        busy, idle = pool.map(work, range(2))
    assert idle == busy == [-0.5, -1, -1.5]


@pytest.mark.parametrize(
    "option", ["gradient_as_bucket_view", "find_unused_parameters", "static_graph"]
)
def test_ddp_keeps_the_dense_layers(client, tmp_path, monkeypatch, option):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    twin = DeepFM()
    model = on_servers(twin)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, **{option: True})
        sparse = Optimizer(client, wrapped, ps.Sgd(0.5), dense=False)
        dense = torch.optim.SGD(wrapped.parameters(), 0.5)
        for step in range(4):
            wrapped.zero_grad(set_to_none=step % 2 == 0)
            loss_of(wrapped, *batch(step)).backward()
            dense.step()
            sparse.step()
    finally:
        torch.distributed.destroy_process_group()
    train(twin, torch.optim.SGD(twin.parameters(), 0.5), 4)
    assert_same(client, model, twin)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_forking_data_loader_works_beside_a_live_client(client):
    twin = DeepFM()
    model = on_servers(twin)
    optimizer = Optimizer(client, model, ps.Sgd(0.5))
    data = [batch(step) for step in range(8)]
    loader = DataLoader(data, batch_size=None, num_workers=4, multiprocessing_context="fork")
    stock = torch.optim.SGD(twin.parameters(), 0.5)
    for _ in range(2):
        for parts in loader:
            optimizer.zero_grad()
            loss_of(model, *parts).backward()
            optimizer.step()
        train(twin, stock, 8)
    assert_same(client, model, twin)


def test_a_lookup_in_a_forked_loader_raises_clearly(client):
    table = Embedding("t", 2)
    Optimizer(client, table, ps.Sgd(0.5))

    def look_up(ids):
        try:
            return table(torch.tensor(ids))
        except ps.Error as error:
            return str(error)

    loader = DataLoader([1], num_workers=1, collate_fn=look_up, multiprocessing_context="fork")
    assert "fork" in next(iter(loader))
    assert table(torch.tensor([1])).shape == (1, 2)
