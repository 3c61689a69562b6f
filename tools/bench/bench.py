"""Trains on Lockstep and on PyTorch DDP in turn, each with two workers of one thread, and compares them."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import reading

PEER = Path(__file__).parent / "peer" / "ddp.py"
TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Work:
    global_batch: int
    steps: int  # Of each of Lockstep's two epochs. The first warms up.
    peer_steps: int
    flags: tuple[str, ...] = ()


WORKS = {
    "lenet": Work(1024, 100, 20),
    "lstm": Work(8, 4000, 500),
    "convlstm": Work(8, 12, 8, ("--image_shape=2,1,3,14,14",)),
    "resnet50": Work(16, 4, 3),
}


@dataclass(frozen=True)
class Result:
    samples_per_second: float
    peak_mb: float  # Of a worker.


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def run_lockstep(tree: Path, model: str, work: Work) -> Result:
    lockstep = str(tree / "bin" / "lockstep")
    with tempfile.TemporaryDirectory() as out:
        job = [f"--model={model}", f"--global_batch_size={work.global_batch}", "--lr=0.001", "--mom=0.9", *work.flags]
        data = ["--benchmark", f"--num_examples={work.steps * work.global_batch}", "--num_epochs=2"]
        output_of(
            [lockstep, "launch", "-n", "2", "-s", "1", "--threads=1", "--device=cpu", f"--out={out}", *job, *data]
        )
        last_epoch = json.loads((Path(out) / "metrics.jsonl").read_text().splitlines()[-1])
        nodes = json.loads(output_of([lockstep, "status", out, "--json"]))["nodes"]
    peak = max(node["peak_memory_bytes"] for node in nodes if node["name"].startswith("worker"))
    return Result(last_epoch["samples_per_second"], peak / 2**20)


def run_ddp(model: str, work: Work) -> Result:
    command = [
        sys.executable,
        str(PEER),
        "train",
        model,
        f"--batch_size={work.global_batch}",
        f"--steps={work.peer_steps}",
    ]
    figures = json.loads(output_of(command).splitlines()[-1])
    return Result(figures["samples_per_second"], figures["peak_rss_mb"])


def median_speed(results: list[Result]) -> float:
    return statistics.median(result.samples_per_second for result in results)


def summary(results: list[Result]) -> str:
    speeds = [result.samples_per_second for result in results]
    digits = 0 if min(speeds) >= 100 else 1
    spread = f"{min(speeds):,.{digits}f} to {max(speeds):,.{digits}f}"
    return f"{median_speed(results):,.{digits}f} ({spread}) | {max(result.peak_mb for result in results):.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    parser.add_argument("models", nargs="*", default=["lenet"], metavar="MODEL", help=f"{', '.join(WORKS)} or all")
    parser.add_argument("--reading", action="store_true", help="measure how reading scales with a file's size instead")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tree", type=Path, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.reading:
        reading.print_table(args.tree)
        return
    models = list(WORKS) if args.models == ["all"] else args.models
    if args.repeats < 1 or not set(models) <= set(WORKS):
        parser.error(f"choose among {', '.join(WORKS)} or all, and at least one repeat")

    # On a larger machine the server and the scheduler would otherwise get cores that DDP does not use.
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores)
    processor = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    print(f"{len(cores)} cores of{processor.partition(':')[2]}; medians of {args.repeats} runs, with their range\n")
    print("| Model | Global batch | Lockstep samples/s | MiB a worker | DDP samples/s | MiB a rank | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for model in models:
        ours, theirs = [], []
        for _ in range(args.repeats):
            ours.append(run_lockstep(args.tree, model, WORKS[model]))
            theirs.append(run_ddp(model, WORKS[model]))
        ratio = median_speed(ours) / median_speed(theirs)
        print(
            f"| {model} | {WORKS[model].global_batch} | {summary(ours)} | {summary(theirs)} | {ratio:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
