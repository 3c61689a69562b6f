"""One log tells the truth."""

import itertools
import json
import os
import pty
import re
import select
import shlex
import shutil
import signal
import subprocess
import time

import pytest
from support import oracle
from support.jobs import DEADLINE, ENDLESS, LOCKSTEP, lockstep, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_with_no_flags_it_trains_the_sample(launch):
    launch.spawn([LOCKSTEP, "launch"]).finish()
    (out,) = (launch.folder / "runs").iterdir()
    log = (out / "logs" / "scheduler.log").read_text()
    assert "2 workers and 1 server" in log
    assert "warning" not in log
    assert float(re.findall(r"Validation-accuracy=(.*)", log)[-1]) > 0.75
    assert (out / "model.safetensors").exists()


def test_the_log_opens_with_the_plan_and_goes_on_in_mxnets_lines(launch):
    job = launch("-n", 2, "-s", 1, "--slices=8", "--global_batch_size=1024", "--num_epochs=2", "--disp_batches=2")
    opening, _, _ = job.log.partition("Epoch[")
    for words in [
        "2 workers",
        "1 server",
        "device cpu",
        "6000 samples",
        "global batch 1024 = 8 x 128",
        "6 steps an epoch",
        "12 updates in all",
    ]:
        assert words in opening
    lines = re.findall(r"Epoch\[.*", job.log)
    expected = []
    for epoch, line in enumerate(job.metrics):
        expected += [
            rf"Epoch\[{epoch}\] Batch \[{b}-{b + 2}\]\tSpeed: \d+\.\d\d samples/sec\taccuracy=0\.\d{{6}}\tloss=[.\d]+"
            for b in (0, 2, 4)
        ]
        expected += [rf"Epoch\[{epoch}\] Train-{name}={line['train_' + name]:f}" for name in ("accuracy", "loss")]
        expected += [rf"Epoch\[{epoch}\] Time cost=\d+\.\d{{3}}"]
        expected += [rf"Epoch\[{epoch}\] Validation-{name}={line['val_' + name]:f}" for name in ("accuracy", "loss")]
    for line, pattern in zip(lines, expected, strict=True):
        assert re.fullmatch(pattern, line)
    assert "\x1b" not in job.log


def test_the_printed_flags_reproduce_the_run(launch, tmp_path):
    oracle.save_images(tmp_path / "my data's.npz", 50)
    job = launch("-n", 3, "--batch_size=7", "--data_train=my data's.npz", "--lr=0.0123", "--num_epochs=2")
    flags = shlex.split(re.search(r"reproduce these weights: (.*)", job.log)[1])
    assert launch("-n", 1, *flags).bits == job.bits


def test_tensorboard_reads_the_events(small_job):
    job = small_job[1]
    events = EventAccumulator(str(job.out)).Reload()
    for name in ("train_loss", "val_accuracy", "lr"):
        assert [event.step for event in events.Scalars(name)] == [4, 8]
        assert [event.value for event in events.Scalars(name)] == pytest.approx([line[name] for line in job.metrics])


def test_tensorboard_has_each_step_once_after_a_resume_from_an_earlier_step(launch, small_job):
    job = launch(*small_job[0], "--num_epochs=3", "--disp_batches=1", "--checkpoint_steps=3")
    for checkpoint in job.checkpoints[1:]:
        shutil.rmtree(checkpoint)
    assert re.search("checkpoint of step [369],", launch.resume(job).finish().log)
    events = EventAccumulator(str(job.out)).Reload()
    assert [event.step for event in events.Scalars("val_accuracy")] == [4, 8, 12]
    assert [event.step for event in events.Scalars("batch/loss")] == list(range(1, 13))


def test_no_metric_is_nan_with_fewer_samples_than_workers(launch, tmp_path):
    oracle.save_images(tmp_path / "one.npz", 1)
    job = launch("-n", 3, "--data_train=one.npz", "--data_val=one.npz", "--disp_batches=1", "--num_epochs=2")
    assert not re.search(r"=-?nan", job.log)
    assert all(value is not None for line in job.metrics for value in line.values())
    assert job.metrics[-1]["val_samples"] == 1


def test_warnings(launch, small_job):
    job = launch(*small_job[0], "--num_examples=60000", "--lr=1e-9")
    assert re.search(r"warning: --num_examples is 60000, but the data holds 100", job.log)
    assert re.search(r"warning: the loss has not moved.*updates \(8 so far.*rate \(1e-09\)", job.log)
    assert [line["samples"] for line in job.metrics] == [100, 100]


def test_a_terminal_gets_a_progress_bar(tmp_path):
    reader, writer = pty.openpty()
    process = subprocess.Popen([LOCKSTEP, "launch", *ENDLESS], cwd=tmp_path, stdin=writer, stdout=writer, stderr=writer)
    try:
        shown, deadline = b"", time.monotonic() + DEADLINE
        while not re.search(rb"\[[#-]{20}\] +\d+%.*\d+ (s|min) left", shown):
            assert select.select([reader], [], [], max(0, deadline - time.monotonic()))[0], shown
            shown += os.read(reader, 65536)
    finally:
        process.kill()
        process.wait(30)
        os.close(reader)
        os.close(writer)
    assert "\x1b" not in next(tmp_path.glob("runs/*/logs/scheduler.log")).read_text()


def test_a_reader_that_leaves_does_not_stop_the_job(launch, small_job):
    flags, alone = small_job
    job = launch(*flags, prefix=["sh", "-c", '"$@" 2>&1 | head -n 1', "sh"])
    assert job.bits == alone.bits


def test_status_shows_who_waits_for_whom(launch):
    job = launch.start("-n", 3, "-s", 1, *ENDLESS).training()
    wait_until(lambda: job.node("worker 2")["samples_per_second"] > 0, "a speed")
    job.process_of("worker 1").send_signal(signal.SIGSTOP)
    wait_until(lambda: job.node("worker 1")["silent_seconds"] > 2.5, "the silence to show")
    assert job.node("server 0")["waiting_for"] == ["worker 1"]
    assert job.node("worker 0")["waiting_for"] == ["server 0"]
    assert (
        min(job.node("worker 0")[name] for name in ("step", "data_seconds", "compute_seconds", "waiting_seconds")) > 0
    )
    table = lockstep("status", job.out)
    assert re.search(r"^server 0 .* waiting .* worker 1$", table, re.MULTILINE)
    assert re.search(r"^worker 1 .* silent for", table, re.MULTILINE)


def test_status_knows_how_a_job_ended(launch, small_job):
    assert small_job[1].status()["state"] == "finished"
    job = launch.start(*ENDLESS, "--max_restarts=0").training()
    job.process_of("scheduler").kill()
    job.finish(1)
    assert job.status()["state"] == "failed"
    assert "is not a run's folder" in lockstep("status", launch.folder, expect=2)


def test_the_log_names_a_straggler(launch):
    job = launch.start("-n", 2, "-s", 1, *ENDLESS).training()
    slow = job.process_of("worker 1")

    def throttle():
        slow.suspend()
        time.sleep(0.15)
        slow.resume()
        return "is a straggler" in job.log

    wait_until(throttle, "a warning")
    assert re.findall(r"(worker \d) on \S+ is a straggler", job.log) == ["worker 1"]


def test_a_trace_has_every_node_on_one_clock(launch, small_job):
    job = launch("-n", 2, "-s", 2, *small_job[0], "--trace")
    assert job.bits == small_job[1].bits
    events = json.loads((job.out / "trace.json").read_text())
    tracks = {event["args"]["name"]: event["pid"] for event in events if event["ph"] == "M"}
    assert set(tracks) == {"scheduler", "worker 0", "worker 1", "server 0", "server 1"}
    lines = {event["name"].split()[0]: event["ts"] for event in events if event["ph"] == "i"}
    for name in ("worker 0", "worker 1"):
        spans = [event for event in events if event["ph"] == "X" and event["pid"] == tracks[name]]
        assert all(before["ts"] + before["dur"] <= after["ts"] for before, after in itertools.pairwise(spans))
        computing = [span for span in spans if span["name"] == "compute" and span["args"]["step"] > 0]
        assert {span["args"]["step"] for span in computing} >= set(range(1, 8))
        assert all(lines["Results"] < span["ts"] for span in computing)


def test_the_log_closes_with_where_the_time_went(small_job):
    shares = re.search(r"Time of the workers: (\d+)% data, (\d+)% compute, (\d+)% waiting", small_job[1].log).groups()
    assert 98 <= sum(map(int, shares)) <= 102
