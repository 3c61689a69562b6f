"""`lockstep selftest`, by itself and under compute-sanitizer."""

import os
import re
import shutil

from gpu_kit.processes import Process
from gpu_kit.stage import LOCKSTEP, Stage
from gpu_kit.verdicts import Skip


def small_shapes(stage: Stage) -> None:
    for precision in ("float32", "tf32", "bfloat16", "fast_math"):
        stage.check(f"every kind of layer, {precision}", _selftest, precision, "--shapes=small")


def real_shapes(stage: Stage, precision: str) -> None:
    shrunk = ["--batch_size=8", "--image_shape=3,32,32"] if stage.host.small else []
    stage.check(f"ResNet-50's layers and dilated 3-D, {precision}", _selftest, precision, "--shapes=real", *shrunk)


def sanitizer(stage: Stage, precision: str) -> None:
    stage.check(f"every kind of layer under memcheck, {precision}", _memcheck, precision)


def _selftest(stage: Stage, precision: str, *flags: str) -> str:
    return _verdict(stage, stage.start(LOCKSTEP, "selftest", *stage.host.device_flags(precision), *flags))


def _verdict(stage: Stage, selftest: Process) -> str:
    status = selftest.exit_status()
    counts = re.search(r"^(\d+) passed, (\d+) failed on (\w+).*", selftest.output, re.MULTILINE)
    if counts is None:
        raise selftest.failure(f"exit status {status}, and no count of the cases: {selftest.last_line}")
    if status != 0 or counts[1] == "0" or counts[2] != "0" or counts[3] != stage.host.device:
        failed = [line for line in selftest.output.splitlines() if "FAILED" in line]
        raise selftest.failure(f"exit status {status}: {counts[0]}", failed)
    return counts[0]


def _memcheck(stage: Stage, precision: str) -> str:
    flags = stage.host.device_flags(precision)
    folders = [os.environ["PATH"], os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if program is None:
        raise Skip("compute-sanitizer is neither on the PATH nor in the CUDA toolkit's folder")
    # cuDNN and Lockstep both make calls that may fail, to learn what the device can do.
    options = ["--tool=memcheck", "--error-exitcode=99", "--report-api-errors=no", "--print-limit=10"]
    run = stage.start(program, *options, LOCKSTEP, "selftest", *flags, "--shapes=small")
    run.exit_status()
    findings = [line for line in run.output.splitlines() if line.startswith("=========")]
    if any("Device not supported" in line for line in findings):
        raise Skip("compute-sanitizer says: Device not supported")
    uses_cuda = stage.host.device == "cuda" and not os.environ.get("LOCKSTEP_GPU_LIBRARY")
    if not uses_cuda and any("before first instrumented API call" in line for line in findings):
        raise Skip("compute-sanitizer has nothing to watch, since this run makes no CUDA call")
    if not any("ERROR SUMMARY: 0 errors" in line for line in findings):
        raise run.failure(f"compute-sanitizer ends with: {run.last_line.lstrip('= ')}", findings)
    return f"0 errors; {_verdict(stage, run)}"
