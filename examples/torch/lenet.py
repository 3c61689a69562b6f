"""LeNet on the arrays `data` and `label` of a .npz file. Arguments: that file, epochs, and a file for the weights."""

import sys

import lockstep.torch
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

torch.manual_seed(0)
arrays = np.load(sys.argv[1])
train_set = TensorDataset(torch.from_numpy(arrays["data"]), torch.from_numpy(arrays["label"]))
layers: list[nn.Module] = []
for channels in ((1, 6), (6, 16), (16, 120)):
    layers += [nn.Conv2d(*channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1080, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
trainer = lockstep.torch.Trainer(model, optimizer, global_batch_size=64)

for _epoch in trainer.epochs(int(sys.argv[2])):
    for x, y in trainer.batches(train_set, shuffle=False):
        loss = F.cross_entropy(model(x), y)
        trainer.backward(loss)

if trainer.rank == 0:
    torch.save(model.state_dict(), sys.argv[3])
