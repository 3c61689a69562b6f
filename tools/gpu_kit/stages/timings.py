"""Lockstep's training speed beside PyTorch's, on one device and at equal precision."""

import functools
import json
import time
from dataclasses import dataclass
from typing import Any

from gpu_kit.jobs import Job
from gpu_kit.processes import Process
from gpu_kit.stage import Stage, python_module
from gpu_kit.verdicts import Skip, require

_TARGET = 1.0


@dataclass(frozen=True)
class Work:
    shape: tuple[int, ...]
    batch: int
    steps: int  # Of each of Lockstep's two epochs. The first warms up.


_WORK = {
    "lenet": Work((1, 28, 28), 1024, 500),
    "lstm": Work((10, 1), 128, 1000),
    "convlstm": Work((2, 1, 3, 14, 14), 64, 100),
    "resnet50": Work((3, 224, 224), 128, 50),
}
_SMALL_WORK = {
    "lenet": Work((1, 28, 28), 16, 5),
    "lstm": Work((10, 1), 8, 5),
    "convlstm": Work((1, 1, 3, 14, 14), 1, 1),
    "resnet50": Work((3, 32, 32), 2, 1),
}


def timings(stage: Stage, precision: str) -> None:
    ratios: dict[str, float] = {}
    for model, work in _work(stage).items():
        stage.check(f"{model} at batch {work.batch}, {precision}", _compare, model, precision, ratios)
    if precision != "float32":
        stage.check(f"resnet50 with {precision} is at least as fast as PyTorch with it", _meets_target, ratios)


def _work(stage: Stage) -> dict[str, Work]:
    return _SMALL_WORK if stage.host.small else _WORK


@functools.cache
def _pytorch(stage: Stage, precision: str) -> Process:
    """One process times all models, since PyTorch is slow to import. It has ended before Lockstep starts."""
    works = json.dumps({model: [work.batch, *work.shape] for model, work in _work(stage).items()})
    options = [f"--device={stage.host.device}", f"--seconds={0 if stage.host.small else 4}"]
    process = stage.start(*python_module("programs.speed"), works, *options, f"--precision={precision}")
    process.exit_status()
    return process


def _pytorch_figures(stage: Stage, model: str, precision: str) -> dict[str, Any]:
    process = _pytorch(stage, precision)
    for line in process.output.splitlines():
        if line.startswith(f'{{"model": "{model}"'):
            return json.loads(line)
    raise process.failure(f"PyTorch gave no figure: {process.last_line}")


def _compare(stage: Stage, model: str, precision: str, ratios: dict[str, float]) -> str:
    work, device = _work(stage)[model], stage.host.device_flags(precision)
    peer = _pytorch_figures(stage, model, precision)
    flags = [f"--model={model}", "--benchmark", f"--image_shape={','.join(map(str, work.shape))}", *device]
    flags += [f"--batch_size={work.batch}", f"--num_examples={work.steps * work.batch}", "--num_epochs=2"]
    flags += ["--lr=0.0001", "--mom=0.9", "--checkpoint_steps=1000000", "--disp_batches=1"]
    job = Job(stage, *flags, servers=stage.host.servers)
    job.process.wait_for("Speed:")
    first_step = time.monotonic() - job.process.started
    speed = job.finish().epochs[-1]["samples_per_second"]
    ratios[model] = speed / peer["samples_per_second"]
    return (
        f"ratio {ratios[model]:.2f}: Lockstep {speed:,.1f} samples/s, PyTorch {peer['samples_per_second']:,.1f}"
        f" ({peer['setup']}); {first_step:.1f} s to Lockstep's first step; its time was {job.time_shares}"
    )


def _meets_target(stage: Stage, ratios: dict[str, float]) -> str:
    if stage.host.small:
        raise Skip("the target is for a GPU at full size")
    require("resnet50" in ratios, "ResNet-50 has not been timed")
    detail = f"the ratio is {ratios['resnet50']:.3f}, and the target {_TARGET}"
    require(ratios["resnet50"] >= _TARGET, f"the target is MISSED: {detail}")
    return detail
