"""SIGTERM gives a checkpoint, one command line starts and resumes, and a job needs no terminal."""

import contextlib
import json
import re
import signal

import pytest
from support.jobs import ENDLESS, LOCKSTEP, assert_gone, lockstep, wait_until


def test_sigterm_to_every_process_gives_a_checkpoint_and_the_same_command_resumes(launch, long_job):
    flags, reference = long_job
    out = launch.folder / "run"
    command = [LOCKSTEP, "launch", "-n", 2, "-s", 2, *flags, f"--out={out}", "--resume=auto"]
    for step, order in [(30, list), (90, reversed)]:
        job = launch.spawn(command, out).training().reach(step)
        reached = job.terminate_all(order)
        assert "SIGTERM" in job.finish(143).last_line
        assert " was lost " not in job.log
        assert int(job.checkpoints[-1].name[5:]) >= reached
    for _ in range(2):  # A job that is requeued after its end only writes its model again.
        job = launch.spawn(command, out).finish()
        assert job.bits == reference.bits
        assert job.figures == reference.figures
    assert "needs --out" in lockstep("launch", "--resume", "auto", expect=2)
    assert "true, false or auto" in lockstep("launch", "--resume=maybe", expect=2)


def test_a_node_that_gets_sigterm_leaves_after_a_checkpoint_and_the_job_goes_on(launch):
    job = launch.start("-n", 2, "-s", 2, *ENDLESS, "--checkpoint_steps=1000000").training()
    for name in ("worker 0", "server 1"):
        reached, before = job.step(), len(job.log)
        job.process_of(name).terminate()
        wait_until(lambda before=before: "(it got SIGTERM) and is restarted" in job.log[before:], f"the loss of {name}")
        saved = re.search(rf"(?s){name} on \S+ got SIGTERM.*Checkpoint of step (\d+).*was lost", job.log[before:])
        assert int(saved[1]) >= reached
    job.reach(job.step() + 5)


def test_a_detached_job_is_followed_and_stopped(launch):
    starter = launch(*ENDLESS, "--detach")
    try:
        assert f"`lockstep stop {starter.out}`" in starter.last_line
        scheduler = starter.process_of("scheduler")
        family = [scheduler.parent().parent(), *scheduler.parent().parent().children(recursive=True)]
        starter.seen.update(family)
        follower = launch.spawn([LOCKSTEP, "logs", starter.out]).wait_for("Speed:", 3)
        assert re.search(r"(?s)Checkpoint of step [1-9].*To resume: ", lockstep("stop", starter.out))
    finally:
        with contextlib.suppress(AssertionError):
            lockstep("stop", starter.out)
    assert_gone(family)
    assert "interrupted by SIGTERM" in follower.finish().last_line
    assert lockstep("logs", starter.out) == follower.log
    assert lockstep("status", starter.out).startswith("stopped at step ")
    assert "no job is running" in lockstep("stop", starter.out, expect=2)
    assert "not a run's folder" in lockstep("logs", launch.folder / "none", expect=2)


def test_a_job_that_fails_to_start_does_not_detach(launch):
    assert "none.npz" in launch("--detach", "--data_train=none.npz", expect=2).last_line
    assert "status 3" in launch("--detach", "sleep 2; exit 3", expect=3).last_line


@pytest.mark.parametrize("fault", ["the scheduler is killed", "a program fails after the job"])
def test_the_status_file_tells_of_a_failure_that_the_scheduler_cannot(launch, fault):
    if fault == "the scheduler is killed":
        job = launch.start(*ENDLESS, "--max_restarts=0").training()
        job.process_of("scheduler").send_signal(signal.SIGKILL)
        job.finish(1)
    else:
        job = launch("-n", 1, "--num_epochs=0", "lockstep-worker; sleep 1; exit 3", expect=3)
    status = json.loads((job.out / "status.json").read_text())
    assert status["state"] == "failed"
    assert status["outcome"]["reason"] in job.last_line
