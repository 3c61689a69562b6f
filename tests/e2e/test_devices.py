"""The CUDA back end: on test doubles of NVIDIA's libraries, and on a GPU where there is one."""

import ctypes
import json
import re
import subprocess
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from support.jobs import DEADLINE, LOCKSTEP, TREE, lockstep, needs_python_package, not_under_sanitizers, script

DOUBLES = {"LOCKSTEP_GPU_LIBRARY": f"{TREE}.cuda_doubles.so"}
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
    if re.search("there is no (NVIDIA driver|GPU)", probe.stderr) and "too old" not in probe.stderr:
        pytest.skip(f"needs a GPU: {probe.stderr.strip()}")
    return probe


def shrunk_job(folder, name):
    """Bytes where the model takes images. A ResNet takes one step in unequal slices, since a second would magnify
    the first one's rounding. For the others, the last step of an epoch has empty slices."""
    random, (shape, label_shape) = np.random.default_rng(0), SHRUNK[name]
    count, batch, slices, epochs = (7, 8, 2, 1) if "resnet" in name else (23, 20, 7, 2)
    size = (count, *shape)
    np.savez(
        folder / "train.npz",
        data=random.normal(size=size) if label_shape else random.integers(256, size=size, dtype=np.uint8),
        label=random.normal(size=(count, *label_shape)) if label_shape else random.integers(10, size=count),
    )
    flags = [f"--model={name}", "--data_train=train.npz", "--data_val=train.npz", "--threads=1", "--mom=0.9", "-s", 1]
    rate = 1e-4 if "resnet" in name else 1e-3
    return [*flags, f"--global_batch_size={batch}", f"--slices={slices}", f"--lr={rate}", f"--num_epochs={epochs}"]


def on_the_cpu(launch, flags):
    """The run, and a function that says by how much another's change of the weights differs from its own."""
    cpu = launch("-n", 1, "--device=cpu", *flags)
    start, expected = launch("-n", 1, "--device=cpu", *flags, "--num_epochs=0").weights, cpu.weights

    def error_of(job):
        """Weights and running statistics move by very different amounts, so the worse of the two counts."""
        found, errors = job.weights, []
        for is_statistic in {"running_" in name for name in start}:
            names = [name for name in start if ("running_" in name) == is_statistic and "num_batches" not in name]
            squares = [sum(np.sum((of[name] - expected[name]) ** 2.0) for name in names) for of in (found, start)]
            errors.append(np.sqrt(squares[0] / squares[1]))
        return np.max(errors)

    return cpu, error_of


def rounding(name):
    """In a ResNet, rounding switches some ReLUs: the CPU with 1 and with 2 threads differs by a few hundredths."""
    return 1e-1 if "resnet" in name else 1e-4


@needs_library
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[not_under_sanitizers] * ("res" in name)) for name in SHRUNK]
)
def test_every_model_trains_to_the_cpus_weights_and_to_the_same_bits_on_any_gpus(launch, name):
    flags = shrunk_job(launch.folder, name)
    cpu, error_of = on_the_cpu(launch, flags)
    alone = launch("-n", 1, "--gpus=2", *flags, env=DOUBLES)
    assert error_of(alone) < rounding(name)
    assert alone.metrics[-1]["val_loss"] == pytest.approx(cpu.metrics[-1]["val_loss"], rel=1e-4)
    layouts = [["-n", 1, "--gpus=0,1"]]
    if name in ("lenet", "lstm"):
        layouts += [["-n", 1], ["-n", 2, "--gpus=0,1,3"], ["-n", 3, "--transport=tcp"]]
    for layout in layouts:
        job = launch(*layout, *flags, env=DOUBLES)
        assert "in its place" not in job.log  # The own kernels would hide a wrong call of cuDNN.
        assert job.bits == alone.bits, layout
        assert job.figures == alone.figures


@needs_library
@pytest.mark.parametrize(
    ("name", "fault", "line"),
    [
        ("lenet", "ConvolutionForward/1=refuse", "algorithm 1 is refused .*; cuDNN's algorithm 0 runs in its place"),
        ("lenet", "ConvolutionBackwardFilter=wrong", "gives wrong numbers .*; Lockstep's own kernels run in its place"),
        ("lstm", "RNNBackwardData=unsteady", "does not give the same bits twice; Lockstep's own kernels run"),
        ("lenet", "HostRegister=refuse", "the driver refuses to pin"),
    ],
)
def test_a_fault_of_a_library_ends_in_right_weights_and_a_line_in_the_log(launch, name, fault, line):
    flags = shrunk_job(launch.folder, name)
    _, error_of = on_the_cpu(launch, flags)
    job = launch("-n", 2, *flags, env=DOUBLES | {"LOCKSTEP_DOUBLES": fault})
    assert error_of(job) < rounding(name)
    warnings = re.findall(rf"worker \d on \S+: (.*{line}.*)", job.log)
    assert 0 < len(warnings) == len(set(warnings)), job.log


@needs_library
def test_the_sum_of_a_gpu_that_has_crashed_never_reaches_the_weights(launch):
    """After a trial copy, each epoch has one full step of 4 chunks, so the crash is in the last one of all."""
    flags = ["-n", 1, "--gpus=0,1", *shrunk_job(launch.folder, "lenet")]
    job = launch(*flags, "--num_epochs=3", env=DOUBLES | {"LOCKSTEP_DOUBLES": "PeerCopy/13=crash"})
    assert re.search("worker 0 on .* was lost .CUDA failed", job.log)
    assert job.bits == launch(*flags, "--num_epochs=3", env=DOUBLES).bits


@needs_library
def test_a_worker_can_do_without_cudnn(launch):
    flags = shrunk_job(launch.folder, "lenet")
    _, error_of = on_the_cpu(launch, flags)
    job = launch(
        "-n", 1, *flags, "--env=LOCKSTEP_CUDNN=off", env=DOUBLES | {"LOCKSTEP_DOUBLES": "PoolingForward=crash"}
    )
    assert error_of(job) < rounding("lenet")
    assert "LOCKSTEP_CUDNN=off)" in job.log


@needs_library
def test_tf32_is_close_repeats_and_is_offered_to_a_run_in_float32(launch):
    flags = shrunk_job(launch.folder, "lenet")
    _, error_of = on_the_cpu(launch, flags)
    offer = "float32 leaves this GPU's tensor cores unused; --dtype=tf32"
    exact, job = launch("-n", 1, *flags, env=DOUBLES), launch("-n", 1, *flags, "--dtype=tf32", env=DOUBLES)
    assert offer in exact.log
    assert re.search(r"device cuda \(test double, cuDNN 9\.\d+\.\d+, cuBLAS 13\.\d+\.\d+\)", exact.log)
    assert offer not in job.log
    assert re.search("Flags that reproduce these weights: .*--dtype=tf32", job.log)
    assert rounding("lenet") < error_of(job) < 0.05
    assert launch("-n", 2, *flags, "--dtype=tf32", env=DOUBLES).bits == job.bits
    fast = launch("-n", 1, *flags, "--fast_math", env=DOUBLES)
    assert offer not in fast.log
    assert error_of(fast) < 0.05
    assert "--dtype is tf32, was float32" in launch.resume(exact, "--dtype=tf32", env=DOUBLES).finish().log
    for run in (job, fast):
        assert len(launch.resume(run, "--num_epochs=3", "--device=cpu").finish().metrics) == 3


@needs_library
def test_a_killed_worker_and_a_killed_server_cost_gpus_no_bit(launch, long_job):
    flags = [*long_job[0], "--num_epochs=3", "--gpus=0,1", "--checkpoint_steps=10"]
    job = launch.start("-n", 2, "-s", 1, *flags, env=DOUBLES)
    job.reach(5).process_of("worker 1").kill()
    job.wait_for("worker 1 on").reach(20).process_of("server 0").kill()
    assert job.finish().log.count("was lost") == 2
    assert job.bits == launch("-n", 1, *flags, env=DOUBLES).bits


@needs_library
@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        (["-n", 3], ["s 0,1", " 2", " 3"]),
        (["-n", 5], [" 0", " 1", " 2", " 3", " 0"]),
        (["-n", 2, "--gpus=3,1"], ["s 3,1", "s 3,1"]),
    ],
)
def test_workers_share_out_a_hosts_gpus_and_each_gets_a_slice(launch, flags, shares):
    job = launch(*flags, "--num_epochs=0", env=DOUBLES)
    assert [line.partition(" uses GPU")[2] for line in job.log.splitlines() if " uses GPU" in line] == shares
    assert f"--slices={sum(share.count(',') + 1 for share in shares)} " in job.log
    assert "Chose CUDA, since the host has 4 GPUs" in job.log or "--gpus=3,1" in flags


@needs_library
def test_mistakes(launch):
    assert "--dtype=tf32 is for GPUs" in launch.refused("--dtype=tf32", "--device=cpu")
    assert "must be off or empty" in launch.refused("--env=LOCKSTEP_CUDNN=0")
    assert "need --shapes=real" in lockstep("selftest", "--batch_size=9", expect=2)
    assert "--gpus names GPU 4, but the host has 4 GPUs" in launch.refused("--gpus=0,4", env=DOUBLES)
    assert "twice" in launch.refused("--gpus=1,1")
    assert "--device=cpu" in launch.refused("--gpus=0", "--device=cpu")
    job = launch("-n", 1, "--gpus=0", "--benchmark", "--model=resnet50", "--batch_size=1000", env=DOUBLES, expect=1)
    assert re.search(r"out of memory for \S+ [MG]B more; more --slices", job.last_line)


@needs_python_package
def test_tf32_is_refused_for_a_script_that_it_would_not_reach(launch):
    text = """
        import torch, lockstep.torch
        model = torch.nn.Linear(1, 1)
        lockstep.torch.Trainer(model, torch.optim.SGD(model.parameters(), lr=1))
    """
    assert "set_float32_matmul_precision" in script(launch, text, "-n", 1, "--dtype=tf32", expect=2).last_line
    assert "torch.autocast" in script(launch, text, "-n", 1, "--dtype=bfloat16", expect=2).last_line


@needs_library
def test_bfloat16_is_close_and_has_the_same_bits_on_any_gpus(launch):
    flags = shrunk_job(launch.folder, "lenet")
    _, error_of = on_the_cpu(launch, flags)
    job = launch("-n", 1, *flags, "--dtype=bfloat16", env=DOUBLES)
    assert "in its place" not in job.log
    assert rounding("lenet") < error_of(job) < 0.2
    assert launch("-n", 2, *flags, "--dtype=bfloat16", "--transport=tcp", env=DOUBLES).bits == job.bits


@needs_library
def test_the_other_commands_make_every_copy_and_wait_too(small_job):
    flags, job = small_job
    command = ["eval", f"--init_from={job.out}/model.safetensors", flags[1], "--batch_size=5", "--threads=1"]
    expected = json.loads(lockstep(*command, "--device=cpu"))
    assert json.loads(lockstep(*command, env=DOUBLES)) == pytest.approx(expected, rel=1e-6)
    for device, options in (("cpu", []), ("cuda", []), ("cuda", ["--dtype=tf32"]), ("cuda", ["--dtype=bfloat16"])):
        lines = lockstep("selftest", f"--device={device}", *options, env=DOUBLES).splitlines()
        assert lines[-1].startswith(f"{len(lines) - 1} passed, 0 failed on {device}")
        assert all(line.endswith("ms a pass") for line in lines[:-1])


@needs_library
@not_under_sanitizers
def test_the_selftest_at_real_shapes_holds_a_gpu_against_the_cpu():
    command = ["selftest", "--device=cuda", "--shapes=real", "--batch_size=8", "--image_shape=3,32,32"]
    lines = lockstep(*command, env=DOUBLES).splitlines()
    assert lines[-1].startswith(f"{len(lines) - 1} passed, 0 failed")
    assert sum(line.startswith("conv") for line in lines) == 23 + 1  # ResNet-50's different ones, and dilated 3-D.


@needs_library
@not_under_sanitizers
def test_cudnn_and_cublas_are_found_in_pytorchs_wheels_and_must_be_whole(launch, tmp_path):
    real = Path(re.search(r"cuDNN \S+ is from (.*)", launch("--num_epochs=0", env=DOUBLES).log)[1])
    venv.create(tmp_path / "venv", symlinks=True)
    wheels = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "venv"})) / "nvidia"
    for folder, pattern in (("cudnn", "libcudnn_*.so.9"), ("cu13", "libcublas*.so.13")):
        (wheels / folder / "lib").mkdir(parents=True)
        for library in real.glob(pattern):
            (wheels / folder / "lib" / library.name).symlink_to(library)
    # Under another name inside both files, the system's own cuDNN will not do.
    for source, copy in (
        (real / "libcudnn.so.9", wheels / "cudnn/lib/libcudnn.so.9"),
        (Path(DOUBLES["LOCKSTEP_GPU_LIBRARY"]), tmp_path / "doubles.so"),
    ):
        copy.write_bytes(source.read_bytes().replace(b"libcudnn.so.9", b"libcudnn.so.0"))
    flags, variables = ["--device=cuda", "--num_epochs=0"], {"LOCKSTEP_GPU_LIBRARY": str(tmp_path / "doubles.so")}
    assert re.search("there is no cuDNN 9 .* no PyTorch for CUDA 13", launch.refused(*flags, env=variables))
    variables["PATH"] = f"{tmp_path}/venv/bin:/usr/bin:/bin"
    assert f"is from {wheels}/cudnn/lib" in launch(*flags, env=variables).log
    (wheels / "cudnn/lib/libcudnn_engines_precompiled.so.9").unlink()
    assert "lacks libcudnn_engines_precompiled.so.9" in launch.refused(*flags, env=variables)
    assert "Chose the CPU, since cuDNN 9 is not complete" in launch("--num_epochs=0", env=variables).log


@without_driver
def test_without_a_driver_auto_takes_the_cpu_and_cuda_is_refused(launch):
    assert "The CPU has no TF32" in launch("--num_epochs=0", "--dtype=tf32").log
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
    assert "wrong numbers" not in gpu.stderr


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("name", SHRUNK)
def test_a_gpu_gives_the_cpus_weights_to_rounding_and_its_own_bits_twice(launch, name):
    flags = shrunk_job(launch.folder, name)
    (cpu, error_of), alone = on_the_cpu(launch, flags), launch("-n", 1, "--gpus=0", *flags)
    assert error_of(alone) < rounding(name)
    for tensor, expected in cpu.weights.items():
        np.testing.assert_allclose(alone.weights[tensor], expected, rtol=1e-3, atol=1e-3, err_msg=tensor)
    assert launch("-n", 2, "--device=cuda", *flags).bits == alone.bits
