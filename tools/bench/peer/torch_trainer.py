"""A built-in model in PyTorch through lockstep.torch, timed as peer/ddp.py times DDP: by its median step."""

import argparse
import itertools
import json
import statistics
import time

import lockstep.torch
import torch
from models import LOSSES, MODELS, random_batch
from torch.utils.data import TensorDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("--batch_size", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--layout", choices=["contiguous_format", "channels_last"], required=True)
    args = parser.parse_args()
    layout = getattr(torch, args.layout)
    model = MODELS[args.model]().to(memory_format=layout)  # type: ignore[call-overload]  # PyTorch's stubs lack this form.
    data = TensorDataset(*random_batch(args.model, 4 * args.batch_size))
    trainer = lockstep.torch.Trainer(model, torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9), args.batch_size)
    starts = []
    for _ in trainer.epochs(args.steps // 4 + 1):
        for x, y in trainer.batches(data):
            starts.append(time.perf_counter())
            trainer.backward(LOSSES[args.model](model(x.to(memory_format=layout)), y))
    seconds = statistics.median(after - before for before, after in itertools.pairwise(starts[2:]))
    if trainer.rank == 0:
        print(json.dumps({"samples_per_second": args.batch_size / seconds}))


if __name__ == "__main__":
    main()
