"""Measures Lockstep beside PyTorch and MXNet, in turn and on the same cores, and prints the ratios."""

import argparse
import functools
import json
import os
import shutil
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import costs
import images
import reading
import runs
from link import Link, linked
from runs import Lockstep, Result, Script, Work

LENET = Work("lenet", 1024, 100, 20)
LSTM = Work("lstm", 8, 4000, 500)
LSTM_CELL = Work("lstm", 8, 2000, 300, (f"--model={Path(__file__).parent}/lstm_cell.model",), ("--as_loop",))
CONVLSTM = Work("convlstm", 8, 12, 8, ("--image_shape=2,1,3,14,14",))
RESNET = Work("resnet50", 16, 5, 3)
RESNET_BFLOAT16 = replace(RESNET, peer_flags=("--autocast",), dtype="bfloat16")
RESNET_MEGABYTES = 102
KEYS = 10_000
RELEASE_TARGETS = {"lenet": 1.5, "lstm": 1, "convlstm": 1.1, "resnet50": 1.25, "keys": 10}
TRANSFORMER = Script("transformer", 4, 20, 20)

Run = Callable[[], Result]


@dataclass(frozen=True)
class Row:
    title: str
    unit: str  # "samples/s" or "ms"
    ours: Run
    peer_name: str
    peer: Run
    target: float | None
    needs_root: bool = False
    work: Work | None = None  # If it trains a native model.


def across(gigabits: float | None, run: Callable[[Link], Result]) -> Run:
    def run_there() -> Result:
        with linked(gigabits) as link:
            return run(link)

    return run_there


def rows_of(ours: Lockstep, mxnet_python: Path) -> dict[str, Row]:
    def training(title: str, work: Work, target: float) -> Row:
        return Row(title, "samples/s", lambda: ours.train(work), "DDP", lambda: runs.ddp_train(work), target, work=work)

    def scripted(title: str, script: Script, target: float, our_back_end: str | None = None) -> Row:
        def timed(back_end: str | None) -> Result:
            figures = ours.run_script(script, back_end)
            return Result(figures["samples_per_second"], max(figures["private_mb"]))

        return Row(title, "samples/s", lambda: timed(our_back_end), "DDP", lambda: timed("gloo"), target)

    def all_reduce(title: str, megabytes: float, target: float) -> Row:
        on = functools.partial(ours.all_reduce, megabytes)
        return Row(title, "ms", lambda: on("lockstep"), "gloo", lambda: on("gloo"), target)

    def local_round(title: str, megabytes: float, target: float | None, *flags: str, servers: int = 2) -> Row:
        run = functools.partial(ours.round, megabytes, None, *flags, servers=servers)
        return Row(title, "ms", run, "DDP", lambda: runs.ddp_round(megabytes), target)

    def mxnet(*arguments: object) -> Run:
        return lambda: Result(runs.mxnet(mxnet_python, *map(str, arguments))["value"])

    def our_round(link: Link) -> Result:
        return ours.round(RESNET_MEGABYTES, link)

    def ddp_round(link: Link) -> Result:
        return runs.ddp_round(RESNET_MEGABYTES, link)

    def our_resnet(link: Link) -> Result:
        return ours.train(RESNET, link)

    # Each direction carries half of one worker's push and half of the other's pull.
    at_link_rate = Result(RESNET_MEGABYTES * 8)
    return {
        "lenet": training("LeNet, global batch 1024", LENET, 2),
        "lstm": training("LSTM, global batch 8", LSTM, 4),
        "lstm-cell": training("The same LSTM written as a cell, and as a loop", LSTM_CELL, 2),
        "convlstm": training("ConvLSTM, 2 steps, global batch 8", CONVLSTM, 1.5),
        "resnet50": training("ResNet-50, global batch 16", RESNET, 1.35),
        "bfloat16": training("The same in bfloat16, beside autocast", RESNET_BFLOAT16, 1.2),
        "bfloat16-gain": replace(
            training("ResNet-50 in bfloat16", RESNET_BFLOAT16, 1.6),
            peer_name="float32",
            peer=lambda: ours.train(RESNET),
        ),
        "round": local_round("Round of 102 MB, one host", RESNET_MEGABYTES, 3),
        "round-one": local_round("The same on one server", RESNET_MEGABYTES, 4, servers=1),
        "round-copy": local_round("On two, from and into the program's own arrays", RESNET_MEGABYTES, None, "--copy"),
        "small-round": local_round("Round of 4 KB, one host", 0.004, 3),
        "tcp": Row(
            "Round of 102 MB between namespaces",
            "ms",
            across(None, our_round),
            "DDP",
            across(None, ddp_round),
            1.5,
            True,
        ),
        "gigabit": Row("The same at 1 Gbit/s", "ms", across(1, our_round), "the link", lambda: at_link_rate, 0.9, True),
        "gigabit-resnet50": Row(
            "ResNet-50 at 1 Gbit/s", "samples/s", across(1, our_resnet), "no limit", across(None, our_resnet), 0.9, True
        ),
        "torch": scripted("LeNet through Job, global batch 1024", Script("lenet", 1024, 60, 20), 1),
        "transformer": scripted("Transformer of 21 M through Job, 4 x 64 tokens", TRANSFORMER, 1.1),
        "ddp-transformer": scripted("The same through DDP on the lockstep back end", TRANSFORMER, 1.05, "lockstep"),
        "all-reduce": all_reduce("All-reduce of 102 MB, one host", RESNET_MEGABYTES, 1.8),
        "small-all-reduce": all_reduce("All-reduce of 4 KB, one host", 0.004, 2),
        "images": Row(
            "JPEGs to random crops of 224 x 224, one core",
            "samples/s",
            lambda: images.with_lockstep(ours),
            "torchvision",
            images.with_torchvision,
            3.5,
        ),
        "mxnet-round": Row(
            "Round of 102 MB, one host",
            "ms",
            lambda: ours.round(RESNET_MEGABYTES),
            "MXNet",
            mxnet("round", RESNET_MEGABYTES, 8),
            2,
        ),
        "mxnet-small-round": Row(
            "Round of 4 KB, one host", "ms", lambda: ours.round(0.004), "MXNet", mxnet("round", 0.004, 1000), 2
        ),
        "keys": Row(
            "Round of 10,000 keys of 16 values",
            "ms",
            lambda: ours.many_keys(KEYS),
            "MXNet",
            mxnet("keys", KEYS, 3),
            None,
        ),
        "mxnet-lenet": Row(
            "LeNet, global batch 1024", "samples/s", lambda: ours.train(LENET), "MXNet", mxnet("lenet", 1024, 20), 2
        ),
    }


def median(results: list[Result]) -> float:
    return statistics.median(result.value for result in results)


def summary(results: list[Result]) -> str:
    def text(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    values = [result.value for result in results]
    return text(median(results)) + (f" ({text(min(values))} to {text(max(values))})" if len(set(values)) > 1 else "")


def compare(row: Row, repeats: int, fma_share: Callable[[Work, float], float]) -> float:
    ours, theirs = zip(*[(row.ours(), row.peer()) for _ in range(repeats)], strict=True)
    ratio = (median(list(ours)) / median(list(theirs))) ** (-1 if row.unit == "ms" else 1)
    peaks = [
        f"{max(result.peak_mb or 0 for result in results):.0f}" for results in (ours, theirs) if results[0].peak_mb
    ]
    verdict = "" if row.target is None else f"{row.target:g}" + ("" if ratio >= row.target else ", missed")
    cells = [
        row.title,
        row.unit,
        summary(list(ours)),
        f"{', '.join(filter(None, [row.peer_name, theirs[0].setting]))}: {summary(list(theirs))}",
        f"{ratio:.2f}",
        verdict,
        " / ".join(peaks),
        f"{fma_share(row.work, median(list(ours))):.0%}" if row.work else "",
    ]
    print("|", " | ".join(cells), "|", flush=True)
    return ratio


def print_growth(ours: Lockstep) -> None:
    memory = ours.run_script(Script("tiny", 4, 50_000, 1000))["private_mb"]
    print("A Job's worker has, after each 5,000 steps, private MiB:", ", ".join(f"{mb:.1f}" for mb in memory))


def plot(ratios: list[tuple[Row, float]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lockstep"})
    figure, axes = plt.subplots(figsize=(9, 1 + 0.33 * len(ratios)), layout="constrained")
    labels = [f"{row.title} (against {row.peer_name})" for row, _ in ratios]
    axes.bar_label(axes.barh(labels, [ratio for _, ratio in ratios], color="#9cc3e6"), fmt="%.2f", padding=8)
    targets = [(row.target, place) for place, (row, _) in enumerate(ratios) if row.target is not None]
    axes.plot([target for target, _ in targets], [place for _, place in targets], "k|", markersize=14, label="target")
    axes.set(xscale="log", xlim=(0.5, 2 * max(ratio for _, ratio in ratios)), xlabel="Lockstep's speed as a multiple")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="rows, other measurements, or all; by default every row"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="draw the ratios into this file")
    parser.add_argument("--release", type=Path, metavar="TREE", help="take this installed Lockstep as every row's peer")
    parser.add_argument("--tree", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--mxnet", type=Path, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()
    ours = Lockstep(args.tree)
    rows = rows_of(ours, args.mxnet)
    if args.release:
        for name, old in rows_of(Lockstep(args.release), args.mxnet).items():
            rows[name] = replace(rows[name], peer_name="release", peer=old.ours, target=RELEASE_TARGETS.get(name))
    others: dict[str, Callable[[], None]] = {
        "growth": lambda: print_growth(ours),
        "reading": lambda: reading.print_table(args.tree),
        "recovery": lambda: costs.print_recovery(ours, [LENET, RESNET], args.repeats),
        "scaling": lambda: costs.print_scaling(ours),
        "tables": lambda: costs.print_tables(ours),
    }
    names = [*rows, *others] if args.names == ["all"] else args.names or list(rows)
    if args.repeats < 1 or not set(names) <= {*rows, *others}:
        parser.error(f"choose among {', '.join([*rows, *others])}, and at least one repeat")

    # On a larger machine the servers and the scheduler would otherwise get cores that the peers do not use.
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores)
    cpu_info = Path("/proc/cpuinfo").read_text()
    processor = next(line for line in cpu_info.splitlines() if line.startswith("model name"))
    limits = json.loads(ours.run("bench", "machine"))
    print(
        f"{len(cores)} cores of{processor.partition(':')[2]}: together {limits['gflops']:.0f} GFLOP/s of FMA", end=" "
    )
    print(
        f"and {limits['gigabytes_per_second']:.0f} GB/s of memory. Medians of {args.repeats} runs, with their range.\n"
    )

    def fma_share(work: Work, samples_per_second: float) -> float:
        return ours.flops(work) * samples_per_second / (1e9 * limits["gflops"])

    ratios = []
    if set(names) & set(rows):
        print("| Work | Unit | Lockstep | Peer | Ratio | Target | MiB a worker, and the peer's | Of the FMA rate |")
        print("|" + "---|" * 8)
    for row in (rows[name] for name in names if name in rows):
        if row.needs_root and (os.geteuid() != 0 or not shutil.which("tc")):
            print(f"| {row.title} | | skipped: needs root and iproute2 | | | | | |")
        elif row.work and row.work.dtype == "bfloat16" and (args.release or "_bf16" not in cpu_info):
            print(f"| {row.title} | | skipped: the processor or the release lacks bfloat16 | | | | | |")
        else:
            ratios.append((row, compare(row, args.repeats, fma_share)))
    if args.plot and ratios:
        plot(ratios, args.plot)
    for name in filter(others.__contains__, names):
        print()
        others[name]()


if __name__ == "__main__":
    main()
