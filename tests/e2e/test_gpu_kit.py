"""The GPU kit: packed from the tree under test, unpacked elsewhere, and rehearsed on the CPU."""

import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from support.jobs import DEADLINE, ROOT, TREE, assert_gone, not_under_sanitizers, wait_until

has_back_end = (TREE / "lib" / "liblockstep_cuda.so").exists()
pytestmark = [
    not_under_sanitizers,
    pytest.mark.skipif(not has_back_end, reason="the CUDA back end was not built: there is no toolkit"),
]

# The test environment has these packages, and a GPU host may not.
ABSENT = ("PIL", "psutil", "safetensors", "torchvision")


def pack(*arguments):
    command = [sys.executable, "-B", "-m", "gpu_kit.pack", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT / "tools", capture_output=True, text=True, timeout=DEADLINE)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("another host")
    done = pack(TREE, folder / "kit.tar.xz")
    assert done.returncode == 0, done.stderr
    assert (folder / "kit.tar.xz").stat().st_size < 40 << 20
    subprocess.run([sys.executable, "-m", "tarfile", "-e", "kit.tar.xz"], cwd=folder, check=True, timeout=DEADLINE)
    return folder / "lockstep-gpu-kit"


class Kit:
    """A copy of the unpacked kit that a test may plant faults in, with a clean environment."""

    def __init__(self, unpacked, launch):
        self.launch, self.folder = launch, launch.folder
        self.root = shutil.copytree(unpacked, self.folder / "the kit", copy_function=os.link)
        for name in ("path", "absent", "tmp"):
            (self.folder / name).mkdir()
        for name in ABSENT:
            (self.folder / "absent" / f"{name}.py").write_text(f"raise ModuleNotFoundError('there is no {name}')")
        write_script(self.folder / "path" / "python3", f'exec "{sys.executable}" "$@"')

    def start(self, *arguments):
        variables = {"PATH": "path:/usr/bin:/bin", "PYTHONPATH": "absent", "TMPDIR": "tmp", "CUDA_HOME": "none"}
        clean = ["env", "-i", *(f"{name}={self.folder}/{value}" for name, value in variables.items())]
        return self.launch.spawn([*clean, "CUDA_VISIBLE_DEVICES=", self.root / "check", *arguments])

    def run(self, *arguments, expect=0):
        """Returns the report."""
        job = self.start(*arguments).finish(expect, seconds=3 * DEADLINE)
        counts = [self.report.count(f" | {outcome} | ") for outcome in ("passed", "FAILED", "skipped")]
        assert job.last_line == "{} passed, {} failed, {} skipped".format(*counts)
        assert not list((self.folder / "tmp").glob("lockstep-check-*"))
        return self.report

    @property
    def report(self):
        return (self.folder / "gpu-report.md").read_text()

    def plant(self, cases):
        """Puts a shell's `case` over the arguments before the kit's `lockstep`, which is then $real."""
        program = self.root / "tree" / "bin" / "lockstep"
        real = program.rename(program.with_name("real"))
        write_script(program, f'real="{real}"\ncase "$*" in\n{textwrap.dedent(cases)}\nesac\nexec "$real" "$@"')


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def stages_in(report):
    return re.findall(r"^## (\S+)", report, re.MULTILINE)


def rows(report, outcome):
    return dict(re.findall(rf"^\| (.*?) \| {outcome} \| (.*) \|$", report, re.MULTILINE))


@pytest.fixture
def kit(unpacked, launch):
    return Kit(unpacked, launch)


def test_the_rehearsal_passes_every_stage_that_a_cpu_can(kit):
    report = kit.run("--device=cpu")
    for check, reason in rows(report, "skipped").items():
        assert re.match("the CPU has no|needs two GPUs|the target is for a GPU|compute-sanitizer", reason), check
    for section in report.split("\n## ")[1:]:
        assert " | passed | " in section or re.match(r"\S+-(tf32|bfloat16)|sanitizer", section), section
    passed = rows(report, "passed")
    for model in (ROOT / "nn" / "models").glob("*.model"):
        assert f"{model.stem} against the CPU, float32" in passed
    assert "images/s" in passed["ResNet-50 from a .rec of 500 x 375 JPEGs, float32"]
    assert "no check has used a GPU" in report
    assert "incomplete" not in report


def test_without_a_gpu_it_fails_and_says_why(kit):
    report = kit.run(expect=1)
    assert re.search(
        "--device=cuda cannot work: .*(driver|GPU|cuDNN)", rows(report, "FAILED")["Lockstep finds the device"]
    )
    assert stages_in(report) == ["host"]


def test_planted_faults_fail_their_checks_and_the_rest_goes_on(kit):
    for model in (kit.root / "tree" / "share" / "lockstep" / "models").glob("resnet*"):
        model.unlink()
    kit.plant("""
        selftest*--shapes=small) printf 'gru FAILED: wrong\\n40 passed, 1 failed on cpu\\n'; exit 1 ;;
        selftest*) printf 'algorithm 4 is refused, so 1 runs in its place\\n3 passed, 0 failed on cpu\\n'; exit ;;
        *--model=lenet*--threads=2) set -- "$@" --lr=0.03 ;;
        "launch -n 2 "*--model=lstm*) set -- "$@" --lr=0.0010001 ;;
    """)
    report = kit.run("--device=cpu", "kernels", "models", "bits-float32", "real-float32", expect=1)
    failed = rows(report, "FAILED")
    assert len(failed) == 3, failed
    assert "1 failed" in failed["every kind of layer, float32"]
    assert "tensors are wrong" in failed["lenet against the CPU, float32"]
    assert "other bits" in failed["lstm on 1 and on 2 workers, float32"]
    assert "ResNet-50's layers and dilated 3-D, float32" in rows(report, "passed")
    assert "gru FAILED: wrong" in report
    assert "so 1 runs in its place" in report
    assert "it leaves out real-tf32, real-bfloat16, bits-tf32, bits-bfloat16, kill," in report


def test_a_cudnn_that_gives_wrong_numbers_fails_the_check_though_lockstep_goes_round_it(kit):
    variables = f"LOCKSTEP_GPU_LIBRARY={TREE}.cuda_doubles.so LOCKSTEP_DOUBLES=PoolingForward=wrong"
    kit.plant(f"*--dtype*|*--fast_math*) echo 1 passed, 0 failed on cuda; exit ;; *) export {variables} ;;")
    failed = rows(kit.run("kernels", "torch", expect=1), "FAILED")
    assert list(failed) == ["every kind of layer, float32", "PyTorch finds the GPU"]
    assert "wrong or unsteady uses of cuDNN were replaced" in failed["every kind of layer, float32"]


@pytest.mark.parametrize(
    ("says", "status", "outcome", "detail"),
    [
        ("ERROR SUMMARY: 0 errors", 0, "passed", "0 errors; 41 passed"),
        ("ERROR SUMMARY: 2 errors", 99, "FAILED", "2 errors"),
        ("Error: Device not supported. Please refer to the manual", 99, "skipped", "Device not supported"),
        ("Error: Target application terminated before first instrumented API call", 255, "skipped", "no CUDA call"),
    ],
)
def test_the_sanitizers_stage_runs_alone_and_takes_its_verdict(kit, says, status, outcome, detail):
    text = f"echo 41 passed, 0 failed on cpu; echo ========= {says}; exit {status}"
    write_script(kit.folder / "path" / "compute-sanitizer", text)
    report = kit.run("--device=cpu", "sanitizer-float32", expect=int(outcome == "FAILED"))
    assert stages_in(report) == ["host", "sanitizer-float32"]
    assert detail in rows(report, outcome)["every kind of layer under memcheck, float32"]


def test_a_deadline_or_a_signal_ends_all_that_a_stage_has_started(kit):
    pids = kit.folder / "pids"
    pids.touch()
    kit.plant(f'selftest*) setsid sleep 600 & echo $! >>"{pids}"; wait ;;')
    job = kit.start("--device=cpu", "--stage_seconds=4", "kernels", "real-float32", "models")

    def sleeper(number):
        wait_until(lambda: pids.read_text().count("\n") > number, f"selftest {number}")
        return psutil.Process(int(pids.read_text().split()[number]))

    first, second = sleeper(0), sleeper(1)
    job.seen.update([first, second])
    assert_gone([first], seconds=0)
    assert "the stage's time ran out" in rows(kit.report, "FAILED")["every kind of layer, float32"]
    job.process.send_signal(signal.SIGTERM)
    job.finish(expect=1)
    assert_gone([second], seconds=0)
    assert "These stages have not run: models." in kit.report


def test_packing_refuses_a_tree_without_the_back_end_and_a_file_that_is_too_large(tmp_path):
    (tmp_path / "tree" / "lib").mkdir(parents=True)
    arguments = tmp_path / "tree", tmp_path / "kit.tar.xz"
    done = pack(*arguments)
    assert (done.returncode, "has no CUDA back end" in done.stderr) == (1, True), done.stderr
    (tmp_path / "tree" / "lib" / "liblockstep_cuda.so").touch()
    done = pack(*arguments, "--limit_mib=1")
    assert (done.returncode, "must stay under 1" in done.stderr) == (1, True), done.stderr
    assert not (tmp_path / "kit.tar.xz").exists()
