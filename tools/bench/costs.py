"""What Lockstep's own mechanisms cost: recovering, serving many workers, and looking rows up."""

import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runs import Lockstep, Work, running

PATIENCE_SECONDS = 600


@dataclass
class Job:
    process: subprocess.Popen[str]
    out: Path

    def await_line(self, pattern: str) -> None:
        assert self.process.stdout is not None
        deadline = time.monotonic() + PATIENCE_SECONDS
        for line in self.process.stdout:
            if re.search(pattern, line):
                return
            if time.monotonic() > deadline:
                break
        sys.exit(f"the job's log did not come to {pattern!r}")

    def status(self) -> dict[str, Any]:
        return json.loads((self.out / "status.json").read_text())

    def node(self, name: str) -> dict[str, Any]:
        return next(node for node in self.status()["nodes"] if node["name"] == name)


@contextmanager
def endless_job(ours: Lockstep, *flags: str) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as out:
        command = [ours.program, "launch", *flags, "--num_epochs=1000000", f"--out={out}"]
        with running((command, {})) as (process,):
            yield Job(process, Path(out))


def print_recovery(ours: Lockstep, works: list[Work], repeats: int) -> None:
    print("| Model | Killed | Seconds until training goes on | Until its next step is in the log |\n|---|---|---|---|")
    for work in works:
        flags = [*work.job_flags(), "--checkpoint_steps=4", "--disp_batches=1", "--max_restarts=99"]
        with endless_job(ours, "-n", "2", "-s", "2", *flags) as job:
            for name in ("worker 1", "server 1", "scheduler"):
                times = []
                for _ in range(repeats):
                    job.await_line("Checkpoint of step")
                    time.sleep(0.6)  # For the status to name the latest process.
                    start = time.monotonic()
                    os.kill(job.node(name)["pid"], signal.SIGKILL)
                    job.await_line("after a pause")
                    goes_on = time.monotonic() - start
                    job.await_line("Speed:")
                    times.append((goes_on, time.monotonic() - start))
                texts = [
                    f"{statistics.median(each):.2f} (at most {max(each):.2f})" for each in zip(*times, strict=True)
                ]
                print(f"| {work.model} | {name.split()[0]} | {' | '.join(texts)} |", flush=True)


@dataclass(frozen=True)
class Costs:
    server_seconds: float  # Of processor time, for one step.
    scheduler_seconds: float
    scheduler_load: float  # As a share of a core.
    server_mb: float


def measure_costs(ours: Lockstep, workers: int, units: int, transport: str) -> Costs:
    """Of one server, for a model of 1000 x `units` weights that takes its workers next to no time."""
    with tempfile.NamedTemporaryFile("w", suffix=".model") as model:
        model.write(
            f'input {{ name: "data" shape: 1000 }} '
            f"layer {{ dense {{ units: {units} bias: false }} }} loss {{ type: mse }}"
        )
        model.flush()
        flags = [
            f"--model={model.name}",
            "--benchmark",
            "--num_examples=1000000",
            "--batch_size=1",
            "--threads=1",
            "--mom=0.9",
        ]
        with endless_job(
            ours, "-n", str(workers), "-s", "1", *flags, f"--transport={transport}", "--disp_batches=1000000"
        ) as job:
            job.await_line("Results go to")
            samples = []
            for seconds in (3, 8):
                time.sleep(seconds)
                samples.append((time.monotonic(), job.node("server 0"), job.node("scheduler")))
    (start, server_before, scheduler_before), (end, server, scheduler) = samples
    steps = server["step"] - server_before["step"]
    scheduler_seconds = scheduler["cpu_seconds"] - scheduler_before["cpu_seconds"]
    server_seconds = server["cpu_seconds"] - server_before["cpu_seconds"]
    return Costs(
        server_seconds / steps,
        scheduler_seconds / steps,
        scheduler_seconds / (end - start),
        server["peak_memory_bytes"] / 2**20,
    )


def print_scaling(ours: Lockstep) -> None:
    megabytes, resnet_megabytes, step_seconds, load = 24, 102, 0.25, 0.7
    print(
        f"| Workers | Server ms a step, 4 KB | {megabytes} MB | Server MiB "
        "| Scheduler ms a step, 4 KB | Its share of a core |"
    )
    print("|" + "---|" * 6)
    for workers in (2, 8, 32):
        small, large = measure_costs(ours, workers, 1, "tcp"), measure_costs(ours, workers, megabytes * 250, "tcp")
        print(
            f"| {workers} | {1e3 * small.server_seconds:.2f} | {1e3 * large.server_seconds:.0f} "
            f"| {large.server_mb:.0f}",
            end=" ",
        )
        print(f"| {1e3 * small.scheduler_seconds:.3f} | {large.scheduler_load:.1%} |", flush=True)
    seconds_per_worker = large.server_seconds / workers / megabytes * resnet_megabytes
    print(
        f"\nProjected from the last row, for ResNet-50 at {step_seconds} s a step "
        f"and servers that are {load:.0%} busy:\n"
    )
    print(
        "| Workers | Server cores | Gbit/s each way for each "
        "| Or with a server beside each worker, for each host | Scheduler |"
    )
    print("|" + "---|" * 5)
    gigabits = resnet_megabytes * 8e-3 / step_seconds
    for count in (16, 64, 256, 1024):
        cores = math.ceil(count * seconds_per_worker / step_seconds / load)
        print(
            f"| {count} | {cores} | {gigabits * count / cores:.1f} | {2 * gigabits * (count - 1) / count:.1f}", end=" "
        )
        print(f"| {large.scheduler_load * count / workers:.0%} of a core |")


def print_tables(ours: Lockstep) -> None:
    print("| Rows of 64 floats | ms a step of 256 ids | Worker MiB |\n|---|---|---|")
    for rows in (100_000, 1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder) / "table.model"
            model.write_text(
                f'input {{ name: "data" shape: 1 }} layer {{ embedding {{ rows: {rows} width: 64 }} }} '
                "layer { dense { units: 1 } } loss { type: mse }"
            )
            work = Work(str(model), 256, 200, 0, ("--mom=0",))
            ours.run("launch", "-n", "1", "-s", "2", *work.job_flags(), f"--out={folder}/run")
            result = ours.result_in(Path(folder) / "run")
        print(f"| {rows:,} | {1e3 * work.global_batch / result.value:.2f} | {result.peak_mb:.0f} |", flush=True)
