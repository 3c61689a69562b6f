"""An LSTM with a learned h0 and each sample's own c0, on the arrays `data`, `c0` and `label` of a .npz file.

Arguments: that file, epochs, and a file for the weights.
"""

import sys

import lockstep.torch
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset


class Forecaster(nn.Module):
    def __init__(self, hidden: int = 16) -> None:
        super().__init__()
        self.h0 = nn.Parameter(torch.zeros(1, 1, hidden))
        self.lstm = nn.LSTM(1, hidden, batch_first=True)
        self.fc = nn.Linear(hidden, 1)

    def forward(self, x: torch.Tensor, c0: torch.Tensor) -> torch.Tensor:
        """x is [N, T, 1] and c0 is [N, hidden]: a state that is part of the sample is split with the batch."""
        return self.fc(self.lstm(x, (self.h0.repeat(1, len(x), 1), c0[None]))[0])


torch.manual_seed(0)
arrays = np.load(sys.argv[1])
train_set = TensorDataset(*(torch.from_numpy(arrays[name]) for name in ("data", "c0", "label")))
model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
trainer = lockstep.torch.Trainer(model, optimizer, global_batch_size=20)

for _epoch in trainer.epochs(int(sys.argv[2])):
    for x, c0, y in trainer.batches(train_set, shuffle=False):
        loss = F.mse_loss(model(x, c0), y)
        trainer.backward(loss)

if trainer.rank == 0:
    torch.save(model.state_dict(), sys.argv[3])
