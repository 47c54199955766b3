"""The table on the shards, and the dense layers under DDP with a stock optimizer.

shardwell up --shards 2 --state-dir state      # prints the address
SHARDWELL_ADDRESS=HOST:PORT torchrun --nproc-per-node 2 examples/ddp_hybrid.py
"""

import torch
import torch.distributed
from torch import nn

import ps
import ps.torch

torch.distributed.init_process_group("gloo")

# A synchronous round averages the table's gradients over the workers, as DDP does the others.
with ps.connect(mode="sync") as client:
    torch.manual_seed(client.rank)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(
            ps.torch.EmbeddingBag("history", 16), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1)
        )
    )
    sparse = ps.torch.Optimizer(client, model, ps.Adagrad(lr=0.1), dense=False)
    dense = torch.optim.Adam(model.parameters(), lr=0.01)

    for step in range(101):
        history = torch.randint(1000, (256, 3))
        clicks = ((history % 2).sum(1) >= 2).float()
        loss = nn.functional.binary_cross_entropy_with_logits(model(history).squeeze(1), clicks)
        model.zero_grad()
        loss.backward()
        sparse.step()
        dense.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

torch.distributed.destroy_process_group()
