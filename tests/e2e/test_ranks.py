"""The launcher in torchrun's place, for programs that never join the job."""

import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from support.jobs import DEADLINE, LOCKSTEP, assert_gone, lockstep, script

GLOO = """import os, sys, time, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
"""


FAILS_IN_A_GROUP = GLOO + 'dist.init_process_group("gloo"); dist.barrier(); 1 / 0'


def ranks(launch, body, *flags, **options):
    return script(launch, GLOO + textwrap.dedent(body), *flags, **options)


def test_workers_get_torchruns_variables(launch):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    show = ["sh", "-c", '[ "$RANK" = 0 ] || env']
    theirs = launch.spawn([*torchrun, "--nproc-per-node=2", "--no-python", *show]).finish().log
    ours = launch("-n", 2, "--threads=1", *show, env={"RANK": "7", "MASTER_ADDR": "elsewhere"}).log
    theirs, ours = (dict(re.findall(r"(?m)^(?:\[worker 1\] )?([A-Z_]+)=(.*)", log)) for log in (theirs, ours))
    names = theirs.keys() - os.environ.keys() - {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE"}
    names = {name for name in names if re.match("TORCH_NCCL|TORCHELASTIC|OMP_|MASTER_|ROLE_|.*RANK|.*_SIZE", name)}
    assert {"RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"} <= names <= ours.keys()
    for name in names - {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"}:
        assert ours[name] == theirs[name], name


def test_a_program_may_take_as_long_as_it_likes_and_listens_on_loopback(launch):
    body = """
        dist.init_process_group("gloo")
        def rest():
            print("resting")
            time.sleep(5)
        rest() if rank == 0 else None
        dist.barrier()
        """
    job = ranks(launch, body, "-n", 2, "--start_timeout=3", "--step_timeout=1", start=True).wait_for("resting")
    sockets = [socket for process in job.descendants() for socket in process.net_connections("tcp")]
    listeners = [socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN]
    assert {address.ip for address in listeners} == {"127.0.0.1"}
    assert int(job.process_of("worker 0").environ()["MASTER_PORT"]) in {address.port for address in listeners}

    first, second = lockstep("status", "--stacks", job.out).split("\nworker 1 on")
    assert first.startswith("running")
    assert re.search(r"rank 0:\n.*\n  MainThread:\n(.*\n)+.*line 7, in rest\n +time.sleep\(5\)", first), first
    assert "dist.barrier()" in second
    assert "warning" not in job.finish().log
    assert "no job is running" in lockstep("status", "--stacks", job.out, expect=2)


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ('raise ValueError("bad batch\\nof 3")', 1, "exited with status 1 after ValueError: bad batch"),
        ("os.kill(os.getpid(), 9)", 1, "was killed by SIGKILL"),
    ],
)
def test_the_last_line_names_the_rank_that_failed_first(launch, fault, status, cause):
    body = f"""
        dist.init_process_group("gloo")
        try:
            dist.barrier()
            if rank == 1:
                {fault}
            time.sleep(600 * rank)
            dist.barrier()
        finally:
            dist.destroy_process_group()
            time.sleep(rank)  # So that rank 0, whose connection has closed, exits sooner.
        """
    job = ranks(launch, body, "-n", 3, start=True)
    assert re.search(f"rank 1 failed first: worker 1 on \\S+ {cause}", job.finish(status).last_line), job.log
    assert "start again" not in job.log


@pytest.mark.parametrize("other", ['dist.init_process_group("gloo")', "time.sleep(600)"])
def test_a_rank_that_is_killed_before_any_group_is_not_restarted_alone(launch, other):
    job = ranks(launch, f"os.kill(os.getpid(), 9) if rank == 1 else time.sleep(1); {other}", "-n", 2, expect=1)
    assert re.search(r"rank 1 failed first: worker 1 on \S+ was killed by SIGKILL", job.last_line), job.log
    assert "restarted" not in job.log


def test_a_rank_that_cleans_up_slowly_after_its_exception_is_still_the_first(launch):
    body = """
        dist.init_process_group("gloo")
        try:
            dist.barrier()
            assert rank == 0, "bad batch"
            dist.barrier()
        finally:
            dist.destroy_process_group()
            time.sleep(600 * rank)
        """
    last_line = ranks(launch, body, "-n", 2, expect=1).last_line
    assert re.search("rank 1 failed first: .* was ending after AssertionError: bad batch", last_line)


def test_ctrl_c_reaches_the_ranks_which_may_save_until_a_second_one(launch):
    program = """
        import os, time
        rank = int(os.environ["RANK"])
        try:
            print("training", flush=True)
            time.sleep(600)
        except KeyboardInterrupt:
            assert rank > 0
            time.sleep(4)
            print("saved", flush=True)
            time.sleep(600)
        """
    job = script(launch, textwrap.dedent(program), "-n", 2, "--max_restarts=1", "--step_timeout=1", start=True)
    family = job.wait_for("] training", 2).descendants()
    job.process.send_signal(signal.SIGINT)
    job.wait_for("] saved").process.send_signal(signal.SIGINT)
    assert "interrupted by SIGINT" in job.finish(130, seconds=10).last_line
    assert "start again" not in job.log
    assert_gone(family)


def test_torchruns_habits_get_a_hint(launch):
    (launch.folder / "train.py").touch()
    assert "put python before it" in launch("-n", 2, "train.py", expect=2).last_line
    assert "-n is the number" in lockstep("launch", "--nproc-per-node", 2, "true", expect=2)


def test_with_max_restarts_all_ranks_start_again(launch):
    body = """
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        dist.init_process_group("gloo")
        dist.all_reduce(x := torch.ones(1))
        print(f"attempt {attempt} has {x.item()}", flush=True)
        dist.barrier()
        assert rank == 0 or attempt > 0
        time.sleep(600 * (attempt == 0))
        """
    job = ranks(launch, body, "-n", 2, "--max_restarts=2")
    assert sorted(re.findall(r"attempt (.) has 2.0", job.log)) == ["0", "0", "1", "1"]
    assert "AssertionError; all ranks start again (1 of 2)" in job.log


def test_restarts_run_out_and_leave_no_process(launch):
    program = 'trap "" TERM; sleep 600 & echo "child $!"; [ $RANK = 0 ] && wait; sleep 0.5; exit 3'
    job = launch.start("-n", 2, "--max_restarts=1", program).wait_for("child", 2)
    first = [psutil.Process(int(pid)) for pid in re.findall(r"child (\d+)", job.log)]
    family = job.wait_for("child", 4).descendants()
    assert not any(process in family and process.status() != psutil.STATUS_ZOMBIE for process in first)
    assert "rank 1 failed first" in job.finish(3).last_line
    assert_gone(family)


def test_an_exception_of_a_process_that_has_gone_does_not_end_the_job(launch):
    job = launch("-n", 2, "--node_timeout=2", f"{sys.executable} -c {shlex.quote(FAILS_IN_A_GROUP)}; sleep 4")
    assert job.log.count("ZeroDivisionError") == 2


def test_a_rank_that_never_comes_to_init_process_group_is_named(launch):
    job = ranks(launch, 'rank == 1 or dist.init_process_group("gloo")', "-n", 2, expect=1)
    assert "rank 0 waits in init_process_group for rank 1, which exited without calling it" in job.last_line


def test_independent_copies_get_a_warning(launch):
    assert "the 2 workers were independent copies: none used" in script(launch, "print(1)", "-n", 2).log
    assert "independent copies, as far as can be told" in launch("-n", 2, "true").log
    assert "independent" not in script(launch, "print(1)", "-n", 1).log
    alone = 'dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)'
    assert "independent copies" in ranks(launch, alone, "-n", 2).log
    forgetful = script(launch, "import accelerate; accelerate.Accelerator()", "-n", 2, env={"CUDA_VISIBLE_DEVICES": ""})
    assert forgetful.log.count("independent copies: Accelerate sees one process") == 1
    assert forgetful.last_line.endswith("but each ran by itself")


def test_accelerate_that_ignores_a_group_on_the_lockstep_back_end_fails_the_job(launch):
    program = """
        import accelerate, lockstep.torch, torch
        torch.distributed.init_process_group("lockstep")
        accelerate.Accelerator()
    """
    job = script(launch, program, "-n", 2, expect=2, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "Accelerate needs cpu=True" in job.last_line


def test_the_users_own_sitecustomize_still_runs(launch):
    (launch.folder / "sitecustomize.py").write_text("MARK = 'mine'")
    job = script(launch, "import sitecustomize as s; print(s.MARK)", "-n", 1, "--env", f"PYTHONPATH={launch.folder}")
    assert "[worker 0] mine" in job.log


def test_tqdms_bars_show_live_on_a_terminal_and_once_in_a_file(launch, tmp_path):
    program = """
        import os, time, tqdm
        for _ in tqdm.trange(2, desc="outer"):
            for step in tqdm.trange(4, desc="inner", leave=False, mininterval=0):
                while step == 2 and not os.path.exists("seen"):
                    time.sleep(0.01)
        """
    (tmp_path / "bars.py").write_text(textwrap.dedent(program))
    reader, writer = pty.openpty()
    command = [LOCKSTEP, "launch", "-n", "1", sys.executable, "bars.py"]
    process = subprocess.Popen(command, cwd=tmp_path, stdin=writer, stdout=writer, stderr=writer)
    try:
        shown, deadline = b"", time.monotonic() + DEADLINE / 4
        while not re.search(rb"\[worker 0\] outer: .* 0/2 .*inner: +50%", shown):
            assert select.select([reader], [], [], max(0, deadline - time.monotonic()))[0], shown
            shown += os.read(reader, 65536)
    finally:
        process.kill()
        process.wait(30)
        os.close(reader)
        os.close(writer)
    (tmp_path / "seen").touch()
    lines = [line for line in launch(*command[2:]).log.splitlines() if line.startswith("[worker 0]")]
    assert len(lines) == 1, lines
    assert "outer: 100%" in lines[0]
