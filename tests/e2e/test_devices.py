"""GPUs, and the late device that stands in for them where there are none."""

import ctypes
import json
import re
import subprocess

import numpy as np
import pytest
from support.jobs import DEADLINE, LOCKSTEP, TREE, lockstep, not_under_sanitizers

LATE = {"LOCKSTEP_GPU_LIBRARY": f"{TREE}.late_device.so"}
CUDA_LIBRARY = TREE / "lib" / "liblockstep_cuda.so"

SHRUNK = {
    "lenet": ((1, 28, 28), ()),
    "lstm": ((6, 1), (6, 1)),
    "convlstm": ((2, 1, 3, 4, 4), (1,)),
    "resnet18": ((3, 33, 33), ()),
    "resnet50": ((3, 33, 33), ()),
    "resnet50_v2": ((3, 33, 33), ()),
}


def has_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


needs_library = pytest.mark.skipif(
    not CUDA_LIBRARY.exists(), reason="the CUDA back end was not built: there is no toolkit"
)
without_driver = pytest.mark.skipif(has_driver(), reason="this host has an NVIDIA driver")


@pytest.fixture(scope="module")
def gpu():
    probe = subprocess.run([LOCKSTEP, "selftest", "--device=cuda"], capture_output=True, text=True, timeout=DEADLINE)
    if probe.returncode == 2:
        pytest.skip(f"needs a GPU: {probe.stderr.strip()}")
    return probe


def shrunk_job(folder, name):
    """Bytes where the model takes images. 23 samples leave a last step with empty slices."""
    random, (shape, label_shape) = np.random.default_rng(0), SHRUNK[name]
    data = random.normal(size=(23, *shape)) if label_shape else random.integers(256, size=(23, *shape), dtype=np.uint8)
    np.savez(
        folder / "train.npz",
        data=data,
        label=random.normal(size=(23, *label_shape)) if label_shape else random.integers(10, size=23),
    )
    flags = [
        f"--model={name}",
        "--data_train=train.npz",
        "--data_val=train.npz",
        "--global_batch_size=20",
        "--threads=1",
    ]
    return [*flags, "--slices=7", "--lr=1e-5", "--mom=0.9", "--num_epochs=2", "-s", 1]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[not_under_sanitizers] * ("50" in name)) for name in SHRUNK])
def test_late_devices_train_to_the_cpus_bits(launch, name):
    flags = shrunk_job(launch.folder, name)
    cpu = launch("-n", 1, "--device=cpu", *flags)
    layouts = (
        [["-n", 2]]
        if "resnet" in name
        else [["-n", 1, "--gpus=2"], ["-n", 1], ["-n", 2, "--gpus=0,1,3"], ["-n", 3, "--transport=tcp"]]
    )
    for layout in layouts:
        job = launch(*layout, *flags, env=LATE)
        assert "device cuda (late device)" in job.log
        assert job.bits == cpu.bits, layout
        assert [line["val_loss"] for line in job.metrics] == [line["val_loss"] for line in cpu.metrics]


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        (["-n", 3], ["s 0,1", " 2", " 3"]),
        (["-n", 5], [" 0", " 1", " 2", " 3", " 0"]),
        (["-n", 2, "--gpus=3,1"], ["s 3,1", "s 3,1"]),
    ],
)
def test_workers_share_out_a_hosts_gpus_and_each_gets_a_slice(launch, flags, shares):
    job = launch(*flags, "--num_epochs=0", env=LATE)
    assert [line.partition(" uses GPU")[2] for line in job.log.splitlines() if " uses GPU" in line] == shares
    assert f"--slices={sum(share.count(',') + 1 for share in shares)} " in job.log
    assert "Chose CUDA, since the host has 4 GPUs" in job.log or "--gpus=3,1" in flags


def test_mistakes(launch):
    assert "--gpus names GPU 4, but the host has 4 GPUs" in launch.refused("--gpus=0,4", env=LATE)
    assert "twice" in launch.refused("--gpus=1,1")
    assert "--device=cpu" in launch.refused("--gpus=0", "--device=cpu")
    job = launch("-n", 1, "--gpus=0", "--benchmark", "--model=resnet50", "--batch_size=1000", env=LATE, expect=1)
    assert re.search(r"out of memory for \S+ [MG]B more; more --slices", job.last_line)


def test_the_other_commands_make_every_copy_and_wait_too(small_job):
    flags, job = small_job
    command = ["eval", f"--init_from={job.out}/model.safetensors", flags[1], "--batch_size=5", "--threads=1"]
    assert json.loads(lockstep(*command, env=LATE)) == json.loads(lockstep(*command, "--device=cpu"))
    for device, variables in (("cpu", {}), ("cuda", LATE)):
        lines = lockstep("selftest", f"--device={device}", env=variables).splitlines()
        assert lines[-1].startswith(f"{len(lines) - 1} passed, 0 failed on {device}")
        assert all(line.endswith("ms a pass") for line in lines[:-1])


@without_driver
def test_without_a_driver_auto_takes_the_cpu_and_cuda_is_refused(launch):
    assert "Chose the CPU, since there is no NVIDIA driver" in launch("--num_epochs=0").log
    for flag in ("--device=cuda", "--gpus=0"):
        assert "there is no NVIDIA driver" in launch.refused(flag)


@needs_library
@without_driver
def test_the_real_back_end_loads_and_says_what_is_missing(launch, tmp_path):
    assert "no NVIDIA driver, or it is too old" in launch.refused(
        "--device=cuda", env={"LOCKSTEP_GPU_LIBRARY": str(CUDA_LIBRARY)}
    )
    (tmp_path / "other.so").write_bytes(CUDA_LIBRARY.read_bytes().replace(b"libcudnn.so.9", b"libcudnn.so.0"))
    assert "there is no cuDNN 9" in launch.refused(
        "--device=cuda", env={"LOCKSTEP_GPU_LIBRARY": str(tmp_path / "other.so")}
    )


def test_a_gpu_passes_the_selftest(gpu):
    assert gpu.returncode == 0, gpu.stdout + gpu.stderr


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("name", SHRUNK)
def test_a_gpu_gives_the_cpus_weights_to_rounding_and_its_own_bits_twice(launch, name):
    flags = shrunk_job(launch.folder, name)
    cpu, alone = launch("-n", 1, "--device=cpu", *flags), launch("-n", 1, "--gpus=0", *flags)
    for tensor, expected in cpu.weights.items():
        np.testing.assert_allclose(alone.weights[tensor], expected, rtol=1e-3, atol=1e-3, err_msg=tensor)
    assert launch("-n", 2, "--device=cuda", *flags).bits == alone.bits
