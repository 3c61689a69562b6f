"""Checks Lockstep on this host's GPU, and writes one report. Exits with 1 if a check fails."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gpu_kit import facts, processes
from gpu_kit.report import Outcome, Report, Result, Section
from gpu_kit.stage import KIT, Host, Stage
from gpu_kit.stages import bits, kernels, photos, scripts, timings, training

# Ending a stage's processes may take 15 s more, which keeps it under 8 minutes.
STAGE_SECONDS = 450

STAGES: dict[str, Callable[[Stage], None]] = {
    "kernels": kernels.small_shapes,
    "real-float32": partial(kernels.real_shapes, precision="float32"),
    "real-tf32": partial(kernels.real_shapes, precision="tf32"),
    "real-bfloat16": partial(kernels.real_shapes, precision="bfloat16"),
    "models": training.models,
    "bits-float32": partial(bits.layouts, precision="float32"),
    "bits-tf32": partial(bits.layouts, precision="tf32"),
    "bits-bfloat16": partial(bits.layouts, precision="bfloat16"),
    "kill": bits.kills,
    "torch": scripts.pytorch_scripts,
    "timings-float32": partial(timings.timings, precision="float32"),
    "timings-tf32": partial(timings.timings, precision="tf32"),
    "timings-bfloat16": partial(timings.timings, precision="bfloat16"),
    "rec": photos.main_job,
    "sanitizer-float32": partial(kernels.sanitizer, precision="float32"),
    "sanitizer-tf32": partial(kernels.sanitizer, precision="tf32"),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"by default all: {', '.join(STAGES)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, and implies --small")
    parser.add_argument("--small", action="store_true", help="shrink every stage")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep every log and run, in a new folder under DIR")
    parser.add_argument("--stage_seconds", type=float, default=STAGE_SECONDS, help="default: %(default)s")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; choose among {', '.join(STAGES)}")
    return args


def prepare_environment() -> None:
    """Lockstep takes cuDNN and cuBLAS from the wheels of the first python3 on the PATH."""
    for name, first in (("PATH", Path(sys.executable).parent), ("PYTHONPATH", KIT)):
        os.environ[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    processes.adopt_orphans()


def run_stages(args: argparse.Namespace, report: Report, folder: Path) -> None:
    host = Host(args.device, small=args.small or args.device == "cpu")

    def look_at_host(stage: Stage) -> None:
        stage.check("the kit's programs run", facts.describe_host, report.facts)
        stage.check("Lockstep finds the device", facts.find_device, report.facts)

    for name, function in [("host", look_at_host), *((name, STAGES[name]) for name in report.stages)]:
        section, started = Section(name), time.monotonic()
        report.sections.append(section)
        stage = Stage(host, section, folder / name, STAGE_SECONDS if name == "host" else args.stage_seconds)
        stage.folder.mkdir()
        try:
            function(stage)
        except KeyboardInterrupt:
            stage.record(Result("the rest of the stage", Outcome.FAILED, "interrupted by a signal"))
            return
        finally:
            section.seconds = time.monotonic() - started
            report.write()
            if not args.keep:
                shutil.rmtree(stage.folder, ignore_errors=True)
        if not host.has_device:
            return


def caveats_of(args: argparse.Namespace) -> list[str]:
    left_out = [name for name in STAGES if args.stages and name not in args.stages]
    caveats = {
        "it uses no real GPU": args.device == "cpu" or bool(os.environ.get("LOCKSTEP_GPU_LIBRARY")),
        "its sizes are shrunk": args.device == "cpu" or args.small,
        f"it leaves out {', '.join(left_out)}": bool(left_out),
    }
    return [text for text, holds in caveats.items() if holds]


def main() -> int:
    args = parse_arguments()
    report = Report(args.report, list(dict.fromkeys(args.stages or STAGES)), caveats_of(args))
    try:
        for parent in filter(None, (args.report.parent, args.keep)):
            parent.mkdir(parents=True, exist_ok=True)
        report.write()
        folder = Path(tempfile.mkdtemp(prefix="lockstep-check-", dir=args.keep)).resolve()
    except OSError as error:
        sys.exit(f"error: cannot write the results: {error}")
    prepare_environment()
    try:
        run_stages(args, report, folder)
    finally:
        if not args.keep:
            shutil.rmtree(folder, ignore_errors=True)
    print(f"The report is in {report.path}" + (f", and the logs are in {folder}" if args.keep else ""))
    print(report.summary())
    return 1 if report.count(Outcome.FAILED) else 0
