"""A slow disk ends no job, and a lost one loses none."""

import re
import shutil
import signal
import time

import psutil
import pytest
from support.jobs import (
    ENDLESS,
    LOCKSTEP,
    ROOT,
    assert_gone,
    lockstep,
    needs_python_package,
    not_under_sanitizers,
    script,
    wait_until,
)
from support.system import require_packages, run


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    require_packages("gcc", "libc6-dev")
    path = tmp_path_factory.mktemp("slow_disk") / "slow_disk.so"
    run("gcc", "-shared", "-fPIC", "-o", path, ROOT / "tests/support/slow_disk.c", "-ldl")
    return path


@pytest.fixture
def slow_disk(library, tmp_path):
    """The variables for a job whose run folder stalls while the file `stall` exists."""
    return {
        "LD_PRELOAD": str(library),
        "SLOW_DISK": f"{tmp_path}/run0/",
        "SLOW_DISK_STALL": str(tmp_path / "stall"),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }


def dense_job(folder, units):
    """The flags of a job with 795 parameters for each unit, and Adam."""
    (folder / "dense.model").write_text(
        f'input {{ name: "data" }}\nlayer {{ flatten {{}} }}\nlayer {{ dense {{ units: {units} }} }}\n'
        "layer { dense { units: 10 } }\nloss { type: cross_entropy }\n"
    )
    return [
        "--model=dense.model",
        "--optimizer=adam",
        "--lr=0.0001",
        "--global_batch_size=4",
        "--slices=1",
        "--threads=1",
    ]


def test_a_disk_that_stalls_for_longer_than_the_timeout_is_named_and_changes_no_bit(launch, long_job, slow_disk):
    flags, reference = long_job
    job = launch.start("-n", 2, *flags, "--node_timeout=3", "--checkpoint_steps=20", "--trace", env=slow_disk).reach(30)
    (launch.folder / "stall").touch()
    job.wait_for(f"warning: the disk of {job.out} has been busy")
    job.process_of("server 1").kill()  # The rollback waits for the disk too.
    time.sleep(1)
    (launch.folder / "stall").unlink()
    job.finish()
    assert job.log.count(" was lost ") == 1
    assert job.bits == reference.bits
    assert job.figures == reference.figures
    assert (job.out / "logs" / "job.log").read_text() == job.log


def test_a_signal_during_the_last_save_lets_the_job_finish(launch, long_job, slow_disk):
    flags, reference = long_job
    job = launch.start(*flags, "--checkpoint_steps=100000", env=slow_disk).training()
    (stall := launch.folder / "stall").touch()
    job.wait_for("has been busy with a checkpoint").process.terminate()
    job.wait_for("Writing a checkpoint before stopping")
    stall.unlink()
    assert "Finished: " in job.finish().last_line
    assert job.bits == reference.bits
    assert job.status()["state"] == "finished"


def test_a_disk_that_never_answers_is_named_as_the_cause(launch, slow_disk):
    flags = ["--node_timeout=3", "--step_timeout=4", "--checkpoint_steps=5"]
    job = launch.start(*ENDLESS, *flags, env=slow_disk).training()
    (launch.folder / "stall").touch()
    assert f"it waits for the disk of {job.out}" in job.finish(1).last_line


@not_under_sanitizers
def test_the_schedulers_memory_stays_small_through_a_slow_checkpoint_and_a_rollback(launch, slow_disk):
    flags = [*dense_job(launch.folder, 25_000), "--benchmark", "--image_shape=1,28,28", "--num_examples=16"]
    flags += ["--num_epochs=2", "-n", 1, "-s", 1, "--node_timeout=3", "--checkpoint_steps=4"]
    job = launch.start(*flags, env={**slow_disk, "SLOW_DISK_RATE": "100e6"}).wait_for("Checkpoint of step 4")
    job.process_of("server 0").kill()
    job.finish()
    assert "step 4" in re.search("was lost.*", job.log)[0]
    assert (job.checkpoints[-1] / "optimizer.safetensors").stat().st_size > 150e6
    assert job.node("scheduler")["peak_memory_bytes"] < 120e6
    assert job.bits == launch(*flags).bits


def test_a_model_that_cannot_fit_is_refused_with_its_bytes_before_any_is_taken(launch):
    flags = [*dense_job(launch.folder, 2_500_000), "--benchmark", "--image_shape=1,28,28", "--num_examples=16"]
    workers = (psutil.virtual_memory().total + psutil.swap_memory().total) // 23_000_000_000 + 1
    job = launch(
        *flags,
        "-n",
        workers,
        f"--slices={workers}",
        f"--global_batch_size={workers}",
        "-s",
        1,
        "--device=cpu",
        expect=2,
    )
    assert "the model does not fit the memory of" in job.last_line
    assert "A worker takes 23.9 GB besides its activations, and the servers share 31.8 GB" in job.last_line
    assert max(int(node["peak_memory_bytes"]) for node in job.status()["nodes"] if "peak_memory_bytes" in node) < 1e9


@not_under_sanitizers
def test_nodes_take_at_least_the_memory_that_the_refusal_counts(launch):
    flags = [*dense_job(launch.folder, 12_500), "--benchmark", "--image_shape=1,28,28", "--num_examples=8"]
    job = launch(*flags, "--num_epochs=1", "-n", 1, "-s", 1, "--transport=tcp", "--device=cpu")
    assert job.node("worker 0")["peak_memory_bytes"] > 3 * 4 * 795 * 12_500
    assert job.node("server 0")["peak_memory_bytes"] > 4 * 4 * 795 * 12_500


def test_a_job_whose_folder_is_deleted_resumes_from_its_mirror(launch, long_job):
    flags, reference = long_job
    mirror = launch.folder / "it's a mirror"
    flags = [*flags, f"--mirror={mirror}", "--checkpoint_steps=25", "--resume=auto"]
    job = launch.start(*flags)
    wait_until(lambda: any(mirror.glob("checkpoints/step-*[1-9]*")), "a checkpoint in the mirror")
    family = job.descendants()
    job.process.kill()
    job.finish(-signal.SIGKILL)
    assert_gone(family)
    shutil.rmtree(job.out)
    resumed = launch.spawn([LOCKSTEP, "launch", f"--out={job.out}", *flags], job.out).finish()
    assert "from the mirror" in resumed.log
    assert re.search("Resuming from the checkpoint of step [1-9]", resumed.log)
    assert resumed.bits == reference.bits == (mirror / "model.safetensors").read_bytes()
    assert resumed.figures == reference.figures
    assert len(list(mirror.glob("checkpoints/*"))) == 2


def test_a_job_whose_folder_is_deleted_under_it_is_still_mirrored_and_can_be_stopped(launch, small_job):
    mirror = launch.folder / "copy"
    job = launch.start(*small_job[0], "--num_epochs=1000000", "--mirror=copy", "--checkpoint_steps=50")
    wait_until((mirror / "metrics.jsonl").exists, "metrics in the mirror")
    first_line = (mirror / "metrics.jsonl").read_text().splitlines()[0]
    shutil.rmtree(job.out.rename(launch.folder / "doomed"), ignore_errors=True)
    assert "interrupted by SIGTERM" in lockstep("stop", job.out)
    assert "were deleted while the job ran" in job.finish(143).log
    assert (mirror / "checkpoints" / job.checkpoints[-1].name).exists()
    assert (mirror / "metrics.earlier.jsonl").read_text().startswith(first_line)
    assert "mirror_problem" not in job.status()


@needs_python_package
def test_a_mirror_has_what_a_script_saved(launch):
    program = """
        import torch, lockstep.torch
        model = torch.nn.Linear(2, 1)
        job = lockstep.torch.Job(model, global_batch_size=4)
        job.save({"a": torch.ones(1)}, "deep/best one.pt")
        """
    job = script(launch, program, "-n", 1, "--mirror=copy")
    assert (launch.folder / "copy/deep/best one.pt").read_bytes() == (job.out / "deep/best one.pt").read_bytes()


def test_a_mirror_is_spoiled_neither_by_a_damaged_checkpoint_nor_by_a_new_run_in_the_same_folder(launch, small_job):
    flags = [*small_job[0], "--mirror=copy", "--checkpoint_steps=3"]
    job = launch(*flags)
    stored = launch.folder / "copy/checkpoints/step-000000008/model.safetensors"
    (job.checkpoints[-1] / "model.safetensors").write_bytes(b"damaged")
    failed = launch.resume(job, "--mirror=copy", "exit 1").finish(1)
    assert "step-000000008 is damaged" in failed.log
    assert stored.read_bytes() == job.bits
    for path in job.out.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert "it holds another run" in launch(*flags, f"--out={job.out}", "--lr=0.01").log
    assert stored.read_bytes() == small_job[1].bits


@pytest.mark.parametrize("name", ["manifest", "model.safetensors"])
def test_a_mirror_stands_in_when_all_checkpoints_are_damaged(launch, small_job, name):
    job = launch(*small_job[0], "--mirror=copy", "--checkpoint_steps=3")
    for checkpoint in job.checkpoints:
        (checkpoint / name).unlink()
        (checkpoint / name).write_bytes(b"damaged")
    resumed = launch.resume(job, "--mirror=copy").finish()
    assert "Fetched the latest checkpoint" in resumed.log
    assert resumed.bits == small_job[1].bits
    assert "falls behind" not in resumed.log
    assert "falls behind unless --mirror is given again" in launch.resume(job).finish().log


def test_a_mirror_is_fetched_over_a_folder_only_if_it_has_gone_on_from_it(launch, small_job):
    first = launch(*small_job[0], "--mirror=copy")
    for name in ("behind", "other"):
        shutil.copytree(first.out, launch.folder / name)
    bits = launch.resume(first, "--num_epochs=3").finish().bits
    launch.resume(first, "--out=other", "--mirror=copy", "--num_epochs=4", "--lr=0.001").finish()
    parted = launch.resume(first, "--mirror=copy").finish()
    assert "does not go on from this folder's last epoch" in parted.log
    assert parted.bits == bits
    assert "Fetched the latest" in launch.resume(first, "--out=behind", "--mirror=copy").finish().log
    assert (launch.folder / "behind/model.safetensors").read_bytes() == (
        launch.folder / "other/model.safetensors"
    ).read_bytes()


def test_a_mirror_that_fails_is_reported_and_overwrites_nothing(launch, small_job):
    flags, reference = small_job
    (launch.folder / "file").write_text("mine")
    (launch.folder / "papers").mkdir()
    (launch.folder / "papers" / "metrics.jsonl").write_text("mine")
    first = launch(*flags, "--mirror=taken", "--lr=0.01")
    for place, cause in [
        ("file/x", "Not a directory"),
        ("papers", "other files"),
        ("taken", "another run"),
        (first.out, "own folder"),
    ]:
        job = launch(*flags, f"--mirror={place}")
        assert re.search(f"warning: cannot copy to the mirror {place}: .*{cause}", job.log)
        assert cause in job.status()["mirror_problem"]
        assert re.search(f"copy to the mirror has failed: .*{cause}", lockstep("status", job.out))
        assert job.bits == reference.bits
    assert (launch.folder / "papers" / "metrics.jsonl").read_text() == "mine"
    assert (launch.folder / "taken" / "model.safetensors").read_bytes() == first.bits
    assert "within the run's folder" in launch.refused("--out=a", "--mirror=a/b")
    assert "must be DIR or HOST:DIR" in launch.refused("--mirror=-oProxyCommand=x:b")
