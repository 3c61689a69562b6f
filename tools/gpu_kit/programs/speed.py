"""Prints PyTorch's training speed for built-in models, a JSON line for each, in its faster memory layout.

The batch stays on the device, and the device is waited for only around a run of steps.
"""

import argparse
import json
import time

import torch
from models import LOSSES, MODELS, random_batch

_LAYOUTS = {"lenet": "channels_last", "resnet50": "channels_last", "convlstm": "channels_last_3d"}


def seconds_a_step(name: str, shape: list[int], layout: str, args: argparse.Namespace) -> float:
    device, seconds = args.device, args.seconds
    memory_format = getattr(torch, layout)
    model, x, y = (
        MODELS[name]().to(device),
        torch.rand(shape, device=device),
        random_batch(name, shape[0])[1].to(device),
    )
    if memory_format != torch.contiguous_format:
        model = model.to(memory_format=memory_format)  # type: ignore[call-overload]  # PyTorch's stubs lack this form.
        x = x.to(memory_format=memory_format) if x.dim() == 4 else x
    try:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, fused=True)
    except (TypeError, RuntimeError):  # Before PyTorch 2.4.
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def run(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=args.precision == "bfloat16"):
                loss = LOSSES[name](model(x), y)
            loss.backward()
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    if seconds == 0:
        return run(1)
    run(5)  # cuDNN tries its algorithms here.
    return run(max(5, round(seconds / run(5))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", type=json.loads, help="JSON with each model's input shape, batch first")
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--seconds", type=float, required=True, help="for each layout; 0 times one cold step")
    parser.add_argument("--precision", choices=["float32", "tf32", "bfloat16"], required=True)
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = args.precision != "float32"
    for name, shape in args.shapes.items():
        layouts = dict.fromkeys(["contiguous_format", _LAYOUTS.get(name, "contiguous_format")])
        seconds, layout = min((seconds_a_step(name, shape, each, args), each) for each in layouts)
        setup = layout
        if args.device == "cuda":
            setup += f", {args.precision}, cuDNN {torch.backends.cudnn.version()}"
        print(json.dumps({"model": name, "samples_per_second": shape[0] / seconds, "setup": setup}), flush=True)


if __name__ == "__main__":
    main()
