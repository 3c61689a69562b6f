"""Checkpoints, and going on from them."""

import contextlib
import json
import re
import shlex
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import oracle
from support.jobs import DEADLINE, ENDLESS, assert_gone, lockstep
from support.system import require_root, run

FORMAT_1 = Path(__file__).parents[1] / "formats" / "checkpoint-1"


def steps_of(job):
    return [int(path.name[5:]) for path in job.checkpoints]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM], ids=lambda how: how.name)
def test_a_signal_writes_a_checkpoint_and_prints_the_command_that_resumes(launch, long_job, how):
    flags, reference = long_job
    job = launch.start("-n", 3, "-s", 2, *flags).reach(30)
    reached = job.step()
    job.process.send_signal(how)
    assert f"interrupted by {how.name}" in job.finish(128 + how).last_line
    assert steps_of(job)[-1] >= reached
    command = shlex.split(re.search("To resume: (.*)", job.log)[1])
    resumed = launch.spawn(command, job.out).finish()
    assert resumed.bits == reference.bits
    assert resumed.figures == reference.figures


def test_after_the_scheduler_is_lost_other_nodes_resume_in_the_middle_of_an_epoch(launch, long_job):
    flags, reference = long_job
    # The checkpoints' steps are 32, 64, ..., and an epoch has 21.
    job = launch.start("-n", 2, "-s", 1, *flags, "--checkpoint_steps=32", "--max_restarts=0").reach(70)
    family = job.descendants()
    job.process_of("scheduler").kill()
    job.finish(1)
    assert_gone(family)
    assert all(step % 32 == 0 for step in steps_of(job))
    with (job.out / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"epoch": 9')
    resumed = launch.resume(job, "-n", 4, "-s", 3).finish()
    assert resumed.bits == reference.bits
    assert resumed.figures == reference.figures
    assert len(resumed.checkpoints) == 3


def test_adam_resumes_for_more_epochs_on_other_servers(launch, small_job):
    flags = [*small_job[0], "--optimizer=adam", "--mom=0", "--lr=0.01"]
    whole = launch("-n", 2, "-s", 1, *flags, "--num_epochs=4")
    half = launch("-n", 2, "-s", 1, *flags)
    assert set(load_file(half.checkpoints[-1] / "optimizer.safetensors")) == {
        f"{name}:moment{number}" for name in half.weights for number in (1, 2)
    }
    resumed = launch.resume(half, "-n", 3, "-s", 3, *flags, "--num_epochs=4").finish()
    assert resumed.bits == whole.bits
    assert resumed.figures == whole.figures
    assert "Resuming from the checkpoint of step 8, in epoch 2; --num_epochs is 4, was 2" in resumed.log
    slower = launch.resume(half, "--num_epochs=5", "--lr=0.002").finish()
    assert "--lr is 0.002, was 0.01" in slower.log
    assert [line["lr"] for line in slower.metrics] == [0.01] * 4 + [0.002]
    assert "is past --num_epochs" not in launch.resume(half).finish().log
    assert "is past --num_epochs=3, so nothing is trained" in launch.resume(half, "--num_epochs=3").finish().log


def test_the_global_batch_stays_when_the_workers_change(launch):
    flags = ["--benchmark", "--num_examples=100", "--batch_size=8", "--threads=1"]
    first = launch("-n", 3, *flags, "--num_epochs=1")
    resumed = launch.resume(first, "-n", 2, *flags, "--num_epochs=2").finish()
    assert "the global batch stays 24 with 2 workers" in resumed.log
    assert resumed.bits == launch("-n", 3, *flags, "--num_epochs=2").bits


def test_another_run_is_refused_by_its_difference_and_nothing_is_lost(launch, long_job, tmp_path):
    flags = [*long_job[0], "--num_epochs=1"]
    job = launch(*flags)
    model = Path(next(flag for flag in flags if flag.startswith("--model="))[8:]).read_text()
    (tmp_path / "wider.model").write_text(model.replace("channels: 16", "channels: 17"))
    (tmp_path / "tanh.model").write_text(model.replace("relu", "tanh"))
    (tmp_path / "moved.model").write_text("# The same model.\n" + model)
    oracle.save_images(tmp_path / "fewer.npz", 999)
    oracle.save_images(tmp_path / "other.npz", 1000, seed=5)
    before = {path: path.read_bytes() for path in job.out.rglob("*") if path.suffix in (".safetensors", ".jsonl")}
    for flag, words in [
        ("--global_batch_size=64", "the global batch is 64, but the checkpoint's is 48"),
        ("--batch_size=16", "the global batch is 32, but the checkpoint's is 48"),
        ("--slices=2", "--slices is 2, but the checkpoint's is 4"),
        ("--seed=1", "--seed is 1"),
        ("--optimizer=sgd", "--optimizer is sgd, but the checkpoint's is adam"),
        ("--model=wider.model", "[17] against"),
        ("--model=tanh.model", "the same tensors, but other layers"),
        ("--data_train=fewer.npz", "has 999 samples, but the checkpoint's had 1000"),
        ("--data_train=other.npz", "had 1000 other ones"),
    ]:
        assert words in launch.resume(job, "--num_epochs=2", flag).finish(2).last_line
    assert all(path.read_bytes() == content for path, content in before.items())
    launch.resume(job, "--num_epochs=2", "--model=moved.model").finish()
    assert "holds no checkpoint" in lockstep("launch", "--resume", f"--out={tmp_path}/none", expect=2)
    assert "--resume needs --out" in lockstep("launch", "--resume", expect=2)
    assert "go on with --resume" in lockstep("launch", f"--out={job.out}", expect=2)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "manifest"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(launch, small_job, name):
    job = launch(*small_job[0], "--checkpoint_steps=3")
    assert steps_of(job) == [3, 6, 8]
    flipped = bytearray((job.checkpoints[2] / name).read_bytes())
    flipped[len(flipped) // 2] ^= 1
    (job.checkpoints[2] / name).write_bytes(flipped)
    (job.checkpoints[1] / name).write_bytes((job.checkpoints[1] / name).read_bytes()[:-7])
    (job.out / "model.safetensors").unlink()
    resumed = launch.resume(job).finish()
    assert re.search(f"step-000000008 is damaged .*{name} fails its checksum.* that of step 3 is used", resumed.log)
    assert "step-000000006 is damaged" in resumed.log
    assert resumed.bits == small_job[1].bits
    assert resumed.figures == small_job[1].figures
    for checkpoint in resumed.checkpoints:
        (checkpoint / name).unlink()
    assert "no checkpoint that is whole" in launch.resume(job).finish(2).last_line


def test_a_full_disk_is_reported_and_destroys_nothing(launch, long_job, tmp_path):
    require_root("to mount a small disk")
    disk = tmp_path / "disk"
    disk.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=12m", "none", disk)
    try:
        job = launch.start(*long_job[0], "--checkpoint_steps=10", f"--out={disk}/run")
        job.out = disk / "run"
        job.reach(30)
        scheduler = job.process_of("scheduler")
        scheduler.suspend()
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(13_000_000))
        scheduler.resume()
        with (disk / "filler").open("ab", buffering=0) as filler:
            for _ in range(DEADLINE * 1000):  # Takes whatever room the job frees.
                if job.process.poll() is not None:
                    break
                with contextlib.suppress(OSError):
                    filler.write(bytes(2_000_000))
                time.sleep(0.001)
        assert re.search(r"was not written: .*No space left on device; that of step \d+ stays", job.log)
        assert "No space left on device" in job.finish(1).last_line
        assert len(job.checkpoints) == 3
        (disk / "filler").unlink()
        resumed = launch.resume(job).finish()
        assert "damaged" not in resumed.log
        assert resumed.bits == long_job[1].bits
        assert resumed.figures == long_job[1].figures
    finally:
        launch.stop()
        run("umount", "--lazy", disk)


def test_two_jobs_cannot_share_a_folder(launch):
    job = launch.start(*ENDLESS).training()
    for flags in ([], ["--resume"]):
        assert "under way" in lockstep("launch", f"--out={job.out}", *flags, expect=2)
    job.reach(job.step() + 5)


def test_by_default_an_epochs_end_gets_a_checkpoint_every_few_seconds(launch):
    job = launch.start(*ENDLESS, "--num_examples=640").wait_for("Checkpoint of step")
    step = int(re.search(r"Checkpoint of step (\d+)", job.log)[1])
    assert step % 5 == 0
    assert step > 5


def test_a_value_that_is_not_finite_leaves_the_last_good_checkpoint(launch, tmp_path):
    data = np.random.default_rng(0).random((64, 1, 28, 28), np.float32)
    data[45, 0, 3, 3] = np.inf
    np.savez(tmp_path / "bad.npz", data=data, label=np.arange(64) % 10)
    flags = ["--data_train=bad.npz", "--shuffle=false", "--global_batch_size=8", "--checkpoint_steps=2"]
    job = launch("-n", 2, *flags, expect=1)
    assert re.search(r"in step 5, worker 1 computed a .* that is not finite", job.last_line)
    assert steps_of(job)[-1] in (2, 4)
    assert all(np.isfinite(values).all() for values in load_file(job.checkpoints[-1] / "model.safetensors").values())


def test_a_checkpoint_of_format_1_resumes(launch, tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    flags = ["--flagfile=job.flags", "-n", 2, "-s", 2]
    # Processors round differently, so only what the checkpoint holds is compared exactly.
    stored = load_file(tmp_path / "run" / "checkpoints" / "step-000000007" / "model.safetensors")
    shutil.copytree(tmp_path / "run", tmp_path / "untouched")
    lockstep("launch", *flags, "--out=untouched", "--resume", "--num_epochs=1", cwd=tmp_path)
    kept = load_file(tmp_path / "untouched" / "model.safetensors")
    assert {name: values.tobytes() for name, values in kept.items()} == {n: v.tobytes() for n, v in stored.items()}

    assert "step 7, in epoch 1" in lockstep("launch", *flags, "--out=run", "--resume", cwd=tmp_path)
    resumed, expected = load_file(tmp_path / "run" / "model.safetensors"), load_file(tmp_path / "final.safetensors")
    for name, values in expected.items():
        np.testing.assert_allclose(resumed[name], values, rtol=1e-4, atol=1e-5)
    lines = [[json.loads(line) for line in (tmp_path / name).open()] for name in ("run/metrics.jsonl", "final.jsonl")]
    for found, wanted in zip(*lines, strict=True):
        assert (found["epoch"], found["samples"]) == (wanted["epoch"], wanted["samples"])
        assert found["train_loss"] == pytest.approx(wanted["train_loss"], rel=1e-4)
