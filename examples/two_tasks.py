"""A model for `shardwell train`, with experts that several tasks share (MMoE; Ma et al., 2018).

shardwell train log.csv --label click,buy --model examples.two_tasks:Experts --out model
shardwell predict model new.csv --model examples.two_tasks:Experts
"""

import torch
from torch import nn

EXPERTS, WIDTH = 3, 32


class Experts(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.embedding = setup.embedding()
        inputs = len(setup.categorical) * setup.dim + len(setup.numeric)
        self.experts = nn.Sequential(nn.Linear(inputs, EXPERTS * WIDTH), nn.ReLU())
        self.gates = nn.Linear(inputs, len(setup.labels) * EXPERTS)
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 1) for _ in setup.labels)

    def forward(self, inputs):
        features = torch.cat([self.embedding(inputs).flatten(1), inputs.numeric], 1)
        experts = self.experts(features).view(len(inputs), EXPERTS, WIDTH)
        mixed = self.gates(features).view(len(inputs), -1, EXPERTS).softmax(2) @ experts
        return torch.cat([head(mixed[:, task]) for task, head in enumerate(self.heads)], 1)
