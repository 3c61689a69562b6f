"""It never hangs, and leaves nothing behind."""

import contextlib
import os
import re
import resource
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
from support.jobs import ENDLESS, assert_gone, not_under_sanitizers, wait_until


@pytest.mark.parametrize("name", ["worker 0", "server 0", "scheduler"])
def test_the_last_node_of_its_kind_ends_the_job_at_once_and_is_named(launch, name):
    job = launch.start("-n", 1, "-s", 1, *ENDLESS, "--node_timeout=600", "--max_restarts=0").training()
    family = job.descendants()
    job.process_of(name).kill()
    job.finish(1, seconds=15)
    assert f"error: {name} on " in job.last_line
    assert_gone(family)


@pytest.mark.parametrize("name", ["worker 0", "server 0", "scheduler"])
def test_the_last_node_of_its_kind_that_freezes_is_named_after_the_timeout(launch, name):
    job = launch.start("-n", 1, *ENDLESS, "--node_timeout=3", "--start_timeout=60", "--max_restarts=0").training()
    family = job.descendants()
    job.process_of(name).suspend()
    job.finish(1, seconds=20)
    assert name in job.last_line
    assert "silent for 3 s" in job.last_line
    assert_gone(family)


def test_a_node_that_never_registers_is_named(launch):
    program = 'if [ "$DMLC_WORKER_ID" = 1 ]; then sleep 600; else exec lockstep-worker; fi'
    job = launch("-n", 2, "--start_timeout=4", program, expect=1)
    assert f"worker 1 on {socket.gethostname()} did not register within 4 s" in job.last_line


@pytest.mark.parametrize(
    "how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda how: how.name
)
def test_however_the_launcher_ends_its_job_is_gone_and_others_run_on(launch, how):
    # One child leaves the session and loses its parent, and neither heeds SIGTERM.
    program = "trap '' TERM; (setsid sleep 600 &); sleep 600 & lockstep-worker; wait"
    job = launch.start("-n", 2, "-s", 1, *ENDLESS, program).training()
    other = launch.start("-n", 1, *ENDLESS).training()
    family = job.descendants()
    assert sum(process.name() == "sleep" for process in family) == 4
    os.killpg(job.process.pid, how)
    assert_gone(family, seconds=5)
    job.finish(-how if how == signal.SIGKILL else 128 + how)
    if how != signal.SIGKILL:
        assert f"interrupted by {how.name}" in job.last_line
    step = other.status()["step"]
    wait_until(lambda: other.status()["step"] > step, "the other job to go on")


def test_a_local_job_is_plain_processes_on_loopback_with_no_files(launch):
    job = launch.start("-n", 2, "-s", 2, *ENDLESS, "--transport=tcp").training()
    family = job.descendants()
    names = sorted(process.name() for process in family)
    assert names == ["lockstep", "lockstep-scheduler"] + ["lockstep-server"] * 2 + ["lockstep-worker"] * 2
    everyone = [psutil.Process(job.process.pid), *family]
    listening = [
        c.laddr.ip for process in everyone for c in process.net_connections() if c.status == psutil.CONN_LISTEN
    ]
    assert listening == ["127.0.0.1"] * 5  # The launcher, each server, and the scheduler twice.

    secret = job.process_of("worker 0").environ()["LOCKSTEP_SECRET"]
    assert not any(secret in " ".join(process.cmdline()) for process in everyone)
    assert not any(secret.encode() in path.read_bytes() for path in job.out.rglob("*.log"))

    shared = launch.start(*ENDLESS).training()
    assert "over shared memory" in shared.log
    assert shared.process_of("worker 0").environ()["LOCKSTEP_SECRET"] != secret
    maps = Path(f"/proc/{shared.node('worker 0')['pid']}/maps").read_text()
    mappings = [line.split() for line in maps.splitlines() if "memfd:lockstep" in line]
    assert sorted(mapping[1] for mapping in mappings) == ["r--s", "rw-s"]  # The weights, and its own gradients.
    details = Path(f"/proc/{shared.node('worker 0')['pid']}/smaps").read_text()
    flags = re.findall(r"(?s)memfd:lockstep.*?VmFlags:([^\n]*)", details)
    assert ["dd" in each.split() for each in flags] == [True, True]  # A core dump leaves them out.
    family = shared.descendants()
    for process in family:  # Other tests use /dev/shm meanwhile.
        files = [each.path for each in (*process.memory_maps(), *process.open_files())]
        assert not [path for path in files if path.startswith("/dev/shm")]
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):  # It may have gone with its agent.
            process.kill()
    assert_gone(family)


@pytest.mark.parametrize(
    ("flags", "words"), [(["--transport=tcp"], "over TCP"), (["--transport=tcp", "--encrypt"], "over encrypted TCP")]
)
def test_tcp_gives_the_same_bits(launch, small_job, flags, words):
    job = launch("-n", 3, "-s", 2, *small_job[0], *flags)
    assert words in job.log
    assert job.bits == small_job[1].bits
    assert job.node("worker 0")["tcp_bytes"] > 8 * 2 * 29150 * 4


@not_under_sanitizers
def test_too_little_shared_memory_falls_back_to_tcp(launch, small_job):
    # Room for the model's file, but not for a server's two versions of it.
    job = launch(*small_job[0], preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000)))
    assert "of shared memory: File too large; using TCP" in job.log
    assert job.bits == small_job[1].bits


@not_under_sanitizers
def test_a_model_that_cannot_be_written_fails_the_job(launch, small_job):
    job = launch(
        *small_job[0], preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)), expect=1
    )
    assert "cannot write" in job.last_line
    assert not list(job.out.glob("model*"))


def test_cores_are_shared_out(launch):
    two = sorted(os.sched_getaffinity(0))[:2]
    for workers, threads in [(1, len(two)), (2, 1), (3, 1)]:
        job = launch("-n", workers, "--num_epochs=0", preexec_fn=lambda: os.sched_setaffinity(0, two))
        assert f"--threads={threads}" in job.log


def test_a_users_program_gets_its_arguments_and_environment_and_is_heard(launch):
    script = "import os, sys; e = os.environ; print(sys.argv[1:], e['DMLC_ROLE'], e['A'], e['B']);"
    script += "print('oh', file=sys.stderr, end='')"
    arguments = ["a b", "it's", '"$HOME"', "--lr=1", ""]
    job = launch(
        "-n", 2, "--env", "A", "--env-worker", "B:x y", sys.executable, "-c", script, *arguments, env={"A": "1"}
    )
    for rank in (0, 1):
        assert f"[worker {rank}] {arguments} worker 1 x y\n" in job.log
        assert f"[worker {rank}] oh\n" in job.log
        assert str(arguments) in (job.out / "logs" / f"worker-{rank}.log").read_text()


def test_the_exit_status_is_the_programs(launch):
    job = launch("-n", 2, '[ "$DMLC_WORKER_ID" = 0 ] && sleep 600; exit 7', expect=7)
    assert "worker 1" in job.last_line
    assert "exited with status 7" in job.last_line
    assert (
        "exited with status 3"
        in launch("-n", 1, "--num_epochs=0", "lockstep-worker; sleep 1; exit 3", expect=3).last_line
    )


def test_a_flood_of_output_is_kept_whole(launch):
    job = launch("-n", 1, "seq", "300000")
    assert (job.out / "logs" / "worker-0.log").read_text().split() == [str(n) for n in range(1, 300001)]
