"""The scheduler is killed or frozen, and the next one goes on as if nothing had happened."""

import json
import os
import random
import re
import shutil
import signal
import sys
import time

import psutil
import pytest
from support.jobs import (
    ENDLESS,
    LOCKSTEP,
    ROOT,
    SANITIZER,
    assert_gone,
    is_running,
    lockstep,
    needs_python_package,
    not_under_sanitizers,
    script,
    wait_until,
)
from support.scripts import places, small_script, strike
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

QUICK = (f"--node_timeout={8 if SANITIZER else 2}", "--start_timeout=60")


def lines_of_metrics(log):
    return [re.sub(r"Speed: \S+", "", line) for line in re.findall(r"Epoch\[\d+\] (?!Time).*", log)]


def next_scheduler(job):
    """One that has not been struck, even before it has written a status. None once the job has ended."""

    def find():
        try:
            family = psutil.Process(job.process.pid).children(recursive=True)
            return next(p for p in family if p.name() == "lockstep-scheduler" and p not in job.seen and is_running(p))
        except (psutil.NoSuchProcess, StopIteration):
            return job.process.poll() is not None

    if (found := wait_until(find, "a new scheduler")) is True:
        return None
    job.seen.add(found)
    return found


def kill_until_the_end(job, longest_life, seed=0):
    """Returns the number of takeovers. A scheduler that has made no progress gives the next one more time."""
    choices, step, patience = random.Random(seed), 0, 1
    while scheduler := next_scheduler(job):
        time.sleep(choices.uniform(0, longest_life * patience))
        step, patience = job.step(), patience * 1.3 if job.step() == step else 1
        if is_running(scheduler):
            scheduler.kill()
    return job.log.count("the new one takes over")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_a_lost_scheduler_changes_no_bit_and_no_line(launch, long_job, how):
    flags, reference = long_job
    job = launch.start("-n", 2, "-s", 2, *flags, *QUICK, "--trace").reach(30)
    victim, others = job.process_of("scheduler"), [job.process_of(name) for name in ("worker 1", "server 0")]
    victim.send_signal(how)
    job.wait_for("takes over")
    assert all(map(is_running, others))
    assert_gone([victim])
    assert job.finish().bits == reference.bits
    assert job.figures == reference.figures
    assert lines_of_metrics(job.log) == lines_of_metrics(reference.log)
    (line,) = re.findall(r"warning: .* was lost .*", job.log)
    cause = "it was killed by SIGKILL" if how == signal.SIGKILL else "silent for"
    assert re.search(rf"the scheduler was lost \({cause}.*\) and is restarted \(1 of 3\); .* pause of \d+ ms", line)
    assert job.node("scheduler")["restarts"] == 1
    traced = [event["name"].split()[0] for event in json.loads((job.out / "trace.json").read_text())]
    assert {"Results", "Finished:"} <= set(traced)


def test_kills_from_the_start_to_the_last_save_change_nothing(launch, long_job):
    flags = [*long_job[0], "--clip_norm=0.1", "--disp_batches=1"]
    reference = launch("-n", 1, *flags)
    job = launch.start("-n", 2, "-s", 2, *flags, "--checkpoint_steps=7", "--max_restarts=1000")
    assert kill_until_the_end(job, longest_life=0.5) >= 5
    assert job.finish().bits == reference.bits
    assert job.figures == reference.figures
    assert lines_of_metrics(job.log) == lines_of_metrics(reference.log)
    assert job.log.count("Finished: ") == 1
    assert not re.search(r"(worker|server) \d.* was lost", job.log)
    events = EventAccumulator(str(job.out)).Reload()
    steps = sum(line["steps"] for line in job.metrics)
    assert [event.step for event in events.Scalars("batch/loss")] == list(range(1, steps + 1))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
@pytest.mark.parametrize("other", ["worker 1", "server 0"])
def test_a_scheduler_that_is_lost_with_another_node(launch, long_job, other, how):
    flags, reference = long_job
    job = launch.start("-n", 2, "-s", 2, *flags, *QUICK, "--checkpoint_steps=25").reach(30)
    for victim in [job.process_of(name) for name in (other, "scheduler")]:
        victim.send_signal(how)
    assert job.finish().bits == reference.bits
    assert job.figures == reference.figures
    assert sorted(re.findall(r"warning: (the scheduler|\w+ \d) .*was lost", job.log)) == sorted(
        [other, "the scheduler"]
    )


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_successor_goes_back_to_the_starting_weights_unless_their_file_has_changed(launch, long_job, is_changed):
    start = launch.folder / "start.safetensors"
    shutil.copy(long_job[1].out / "model.safetensors", start)
    flags = [*long_job[0], f"--init_from={start}", "--checkpoint_steps=100000"]
    job = launch.start("-n", 2, "-s", 1, *flags).reach(10)
    job.process_of("scheduler").kill()
    job.wait_for("takes over")
    if is_changed:
        start.write_bytes(start.read_bytes()[:-4] + bytes(4))
    job.process_of("server 0").kill()
    if is_changed:
        assert "start.safetensors has changed since the job began" in job.finish(1).last_line
    else:
        assert "checkpoint of step 0" in job.finish().log
        assert job.bits == launch("-n", 1, *flags).bits


@pytest.mark.parametrize("how", ["overwritten", "emptied", "replaced"])
def test_a_rollback_never_takes_other_starting_weights(launch, long_job, how):
    start = launch.folder / "start.safetensors"
    shutil.copy(long_job[1].out / "model.safetensors", start)
    flags = [*long_job[0], "--checkpoint_steps=100000"]
    job = launch.start("-n", 2, "-s", 1, *flags, f"--init_from={start}").reach(10)
    other = start.read_bytes()[:-4] + bytes(4)
    if how == "replaced":
        start.unlink()
    start.write_bytes(b"" if how == "emptied" else other)
    job.process_of("server 0").kill()
    if how == "replaced":
        assert "checkpoint of step 0" in job.finish().log
        assert job.bits == launch("-n", 1, *flags, f"--init_from={long_job[1].out}/model.safetensors").bits
        return
    assert "start.safetensors has changed since the job began" in job.finish(1).last_line
    start.write_bytes(other)
    assert "start.safetensors as that file is now" in launch.resume(job, "--num_epochs=1").finish().log


def test_status_tells_of_a_frozen_scheduler_and_of_a_lost_launcher(launch):
    job = launch.start(*ENDLESS).training()
    scheduler = job.process_of("scheduler")
    scheduler.suspend()
    try:
        wait_until(lambda: "the scheduler is frozen" in lockstep("status", job.out), "a word of the freeze")
        assert job.node("scheduler")["silent_seconds"] > 2
    finally:
        scheduler.resume()
    assert "launcher was lost" not in lockstep("status", job.out)
    job.process.kill()
    wait_until(lambda: "the launcher was lost" in lockstep("status", job.out), "a word of the launcher")
    assert "the launcher was lost" in launch.spawn([LOCKSTEP, "logs", job.out]).finish().last_line


def test_a_scheduler_that_freezes_before_it_listens_is_replaced(launch, small_job):
    # Looking through 4 GiB of zeros keeps the first one from listening for a while.
    start = launch.folder / "start.safetensors"
    header = json.dumps({"w": {"dtype": "F32", "shape": [1 << 30], "data_offsets": [0, 4 << 30]}}).encode()
    start.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(start, start.stat().st_size + (4 << 30))
    flags = ["-n", 1, *small_job[0], f"--init_from={start}", "--start_timeout=20"]
    job = launch.start(*flags)
    next_scheduler(job).suspend()
    start.unlink()
    shutil.copy(small_job[1].out / "model.safetensors", start)
    assert job.finish().bits == launch(*flags).bits
    assert "the scheduler was lost (it did not listen within 20 s) and is restarted (1 of 3)" in job.log


def test_restarts_run_out(launch):
    job = launch.start("-n", 1, *ENDLESS, "--max_restarts=1").training()
    next_scheduler(job).kill()
    family = job.wait_for("takes over").descendants()
    job.process_of("scheduler").kill()
    assert re.search("error: scheduler on .* SIGKILL and has no restart left", job.finish(1, seconds=15).last_line)
    assert_gone(family)


def test_those_who_have_joined_stay_and_ctrl_c_still_gives_a_checkpoint(launch, tmp_path):
    job = launch.start("-n", 1, *ENDLESS, "--slices=2", *QUICK).training()
    guest = launch.spawn([LOCKSTEP, "join", job.out], tmp_path / "guest")
    job.wait_for("has joined and runs 1 slice").reach(10)
    job.process_of("scheduler").suspend()
    reached = job.step()
    job.process.send_signal(signal.SIGINT)
    assert job.finish(130).status()["checkpoint_step"] >= reached > 0
    assert job.log.count(" was lost ") == 1
    assert "interrupted by SIGINT" in guest.finish(130).last_line


@not_under_sanitizers
def test_a_journal_without_room_is_named_and_no_scheduler_goes_on_from_it(launch):
    job = launch.start("-n", 1, *ENDLESS, "--checkpoint_steps=100000000").training()
    scheduler = job.process_of("scheduler")
    scheduler.rlimit(psutil.RLIMIT_FSIZE, (2000, 2000))
    job.wait_for("while that lasts, no scheduler can take over")
    scheduler.kill()
    assert "cannot take over: its journal could not be written" in job.finish(1).last_line


WITH_A_TABLE = """
    table = lockstep.torch.Embedding(50, 4)
    job, model, optimizer = start(nn.ModuleDict({"table": table, "head": mlp()}))
    data = TensorDataset(torch.arange(32), Y)
    for epoch in job.epochs(25):
        for step in job.steps(data):
            optimizer.zero_grad()
            for x, y in step:
                step.backward(F.cross_entropy(model["head"](table(x)), y))
                reach("slice", step.number)
            optimizer.step()
        for x, y in job.validation(data):
            job.record(loss=F.cross_entropy(model["head"](table(x)), y))
            reach("validation", epoch)
        job.save(job.metrics["val_loss"], f"{epoch}.pt")
    reach("after")
"""


@needs_python_package
def test_a_script_goes_on_through_takeovers_anywhere(launch):
    reference = small_script(launch, WITH_A_TABLE, "-n", 1, "--threads=1")
    flags = ["-n", 2, "-s", 2, "--threads=1", "--checkpoint_steps=3", "--max_restarts=1000"]
    faults = {"slice-5": ["worker 0"], "validation-4": [], "slice-30": ["server 1"], "after": []}
    placed = small_script(launch, WITH_A_TABLE, *flags, *places(faults), start=True)
    for place, others in faults.items():
        assert strike(placed, place, "scheduler", *others), placed.log
    assert placed.finish().log.count("takes over") == 4
    anywhere = small_script(launch, WITH_A_TABLE, *flags, start=True)
    assert kill_until_the_end(anywhere, longest_life=0.4) >= 5
    assert lines_of_metrics(anywhere.finish().log) == lines_of_metrics(reference.log)
    for job in (placed, anywhere):
        assert job.bits == reference.bits
        assert job.figures == reference.figures
        for path in reference.out.glob("*.pt"):
            assert (job.out / path.name).read_bytes() == path.read_bytes()


@needs_python_package
@pytest.mark.parametrize("name", ["checkpoint-1-trainer", "checkpoint-2"])
def test_a_successor_reads_the_checkpoint_that_a_script_resumes_from(launch, tmp_path, name):
    stored = ROOT / "tests" / "formats" / name
    jobs = []
    for out in (tmp_path / "calm", tmp_path / "struck"):
        shutil.copytree(stored / "run", out)
        program = f"until [ -e {out}/go ]; do sleep 0.1; done; exec {sys.executable} {stored}/train.py"
        jobs.append(
            job := launch.spawn(
                [LOCKSTEP, "launch", "-n", 1, f"--out={out}", "--resume", "--max_restarts=1", program], out
            )
        )
        if out.name == "struck":
            wait_until(job.raw_status, "the scheduler to listen")
            job.process_of("scheduler").kill()
            job.wait_for("takes over")
        (out / "go").touch()
    assert jobs[0].finish().bits == jobs[1].finish().bits
    assert jobs[0].figures == jobs[1].figures


@needs_python_package
def test_ranks_of_torch_distributed_go_on(launch):
    program = """
        import time, lockstep.torch, torch
        torch.distributed.init_process_group("lockstep")
        print("begun", flush=True)
        for _ in range(100):
            torch.distributed.all_reduce(total := torch.ones(1))
            assert total == 2
            time.sleep(0.02)
    """
    job = script(launch, program, "-n", 2, *QUICK, start=True).wait_for("begun", 2)
    job.process_of("scheduler").suspend()
    assert job.finish().last_line.endswith("every rank has finished")
    assert job.log.count("takes over") == 1


@needs_python_package
def test_an_exception_during_a_long_freeze_costs_only_that_worker(launch):
    body = """
        def inside(step):
            reach(RANK, step.number)
            if RANK == 1 and step.number == 2 and not Path("raised").exists():
                Path("raised").touch()
                raise ValueError("bad luck")

        train(*start(), inside=inside)
    """
    job = small_script(launch, body, "-n", 2, "--node_timeout=13", *places(["1-2"]), start=True)
    wait_until((launch.folder / "at-1-2").exists, "the step")
    job.process_of("scheduler").suspend()
    (launch.folder / "at-1-2").unlink()
    assert re.search(r"worker 1 .* was lost \(it raised ValueError: bad luck", job.finish().log)
