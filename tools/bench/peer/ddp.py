"""PyTorch DDP over gloo, one thread a rank: the figures to beat.

Each rank is started with its --rank, the same --rendezvous file, and GLOO_SOCKET_IFNAME.

python ddp.py train lenet --batch_size 1024     samples/s; the batch is global
python ddp.py allreduce --megabytes 102         ms for one all-reduce and one SGD update
"""

import argparse
import json
import os
import resource
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from models import LOSSES, MODELS, LstmLoop, random_batch


def median_seconds(step: Callable[[], object], steps: int) -> float:
    times = []
    for _ in range(steps + 2):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def train(args: argparse.Namespace) -> dict[str, float]:
    """Tries both memory layouts and reports the faster one. The compiler chooses its own."""
    layouts = [torch.contiguous_format]
    if args.model != "lstm":
        layouts.append(torch.channels_last_3d if args.model == "convlstm" else torch.channels_last)
    seconds = min(time_training(args, layout) for layout in (layouts[-1:] if args.compile else layouts))
    return {"samples_per_second": args.batch_size / seconds}


def time_training(args: argparse.Namespace, layout: torch.memory_format) -> float:
    model = LstmLoop() if args.as_loop else MODELS[args.model]()
    x, y = random_batch(args.model, args.batch_size // args.ranks)
    if layout != torch.contiguous_format:
        model = model.to(memory_format=layout)  # type: ignore[call-overload]  # PyTorch's stubs lack this form.
        x = x.to(memory_format=layout) if x.dim() == 4 else x
    if args.ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)
    forward = torch.compile(model) if args.compile else model

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=args.autocast):
            loss = LOSSES[args.model](forward(x), y)
        loss.backward()
        optimizer.step()

    return median_seconds(step, args.steps)


def allreduce(args: argparse.Namespace) -> dict[str, float]:
    weight = torch.zeros(int(args.megabytes * 250_000), requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    optimizer = torch.optim.SGD([weight], lr=1e-3, momentum=0.9, fused=True)

    def step() -> None:
        dist.all_reduce(weight.grad)
        optimizer.step()

    return {"milliseconds": 1e3 * median_seconds(step, args.steps)}


def run_rank(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{args.rendezvous}", rank=args.rank, world_size=args.ranks)
    figures = train(args) if args.job == "train" else allreduce(args)
    figures["peak_rss_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    if args.rank == 0:
        print(json.dumps(figures), flush=True)
    dist.barrier()
    os._exit(0)  # A rank that shuts gloo down now and then aborts.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["train", "allreduce"])
    parser.add_argument("model", nargs="?", choices=list(MODELS), default="lenet")
    parser.add_argument("--as_loop", action="store_true", help="the LSTM, step by step")
    parser.add_argument("--compile", action="store_true", help="with torch.compile")
    parser.add_argument("--autocast", action="store_true", help="in bfloat16")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--megabytes", type=float, default=102)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--rendezvous", required=True)
    run_rank(parser.parse_args())
