"""The three binaries start with only the DMLC_* variables and a secret, in any order."""

import contextlib
import re
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest
from support import oracle
from support.jobs import ENDLESS, LOCKSTEP, TREE, lockstep, wait_until

SECRET = "a secret of the tests, long enough"


def journals_of(launch):
    """A journal has its job's working folder."""
    own = []
    for path in Path("/dev/shm").glob("lockstep-journal-*"):
        with contextlib.suppress(OSError):
            own += [path] * (bytes(launch.folder) in path.read_bytes())
    return own


@pytest.fixture
def start(launch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    common = {
        "DMLC_PS_ROOT_URI": "localhost",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NUM_WORKER": "2",
        "DMLC_NUM_SERVER": "1",
    }

    def start(role, *flags, cwd=launch.folder, out=None, **variables):
        out = out or launch.folder / f"{role}{len(launch.jobs)}"
        command = [TREE / "bin" / f"lockstep-{role}", *flags, *([f"--out={out}"] if role == "scheduler" else [])]
        return launch.spawn(
            command, out, cwd=cwd, env={**common, "DMLC_ROLE": role, "LOCKSTEP_SECRET": SECRET, **variables}
        )

    start.port = port
    yield start
    launch.stop()
    for journal in journals_of(launch):  # Of schedulers that were killed.
        journal.unlink(missing_ok=True)


@pytest.mark.parametrize(
    "order", ["scheduler server worker worker", "worker worker server scheduler", "server worker scheduler worker"]
)
def test_any_order_gives_the_same_bits(start, small_job, tmp_path, order):
    flags, alone = small_job
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbf" + SECRET.encode() + b"\r\n")
    nodes = []
    for role in order.split():
        secret = {"LOCKSTEP_SECRET": "", "LOCKSTEP_SECRET_FILE": "secret"} if role == "server" else {}
        nodes.append(start(role, *(flags if role == "scheduler" else []), **secret))
        time.sleep(0.3)
    scheduler = [node.finish() for node in nodes][order.split().index("scheduler")]
    assert scheduler.bits == alone.bits
    assert "Epoch[1] Validation-accuracy" in (scheduler.out / "logs" / "scheduler.log").read_text()


def test_a_port_forwarder_with_nobody_behind_it_is_not_taken_for_a_wrong_secret(start, small_job):
    flags, alone = small_job
    with socket.create_server(("127.0.0.1", start.port)) as forwarder:
        forwarder.settimeout(60)
        server = start("server")
        for _ in range(10):
            forwarder.accept()[0].close()
    nodes = [start("scheduler", *flags), server, start("worker"), start("worker")]
    for node in nodes:
        node.finish()
    assert nodes[0].bits == alone.bits


def test_ipv6(start, small_job):
    flags, alone = small_job
    nodes = [
        start(role, *flags, "--transport=tcp", DMLC_PS_ROOT_URI="::1")
        for role in ("scheduler", "server", "worker", "worker")
    ]
    for node in nodes:
        node.finish()
    assert nodes[0].bits == alone.bits
    assert "listens at [::1]:" in nodes[1].log


def test_strangers_and_extra_nodes_are_refused_and_the_job_goes_on(start, small_job):
    flags, alone = small_job
    scheduler = start("scheduler", *flags)
    assert (
        "the secret must be the same"
        in start("worker", LOCKSTEP_SECRET="not the secret of this job").finish(2).last_line
    )
    assert "--lr=0.5, but the scheduler with '0.05'" in start("worker", "--lr=0.5").finish(2).last_line
    assert "room for 2 workers" in start("worker", DMLC_WORKER_ID="2").finish(2).last_line
    for role in ("server", "worker", "worker"):
        start(role)
    assert scheduler.finish().bits == alone.bits
    assert scheduler.node("scheduler")["refused_connections"] > 0


def test_junk_on_every_port_disturbs_nothing(launch):
    job = launch.start(*ENDLESS).training()
    everyone = [psutil.Process(job.process.pid), *job.descendants()]
    ports = [c.laddr.port for process in everyone for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(20, b"\0") + bytes(32)
    for port in ports:
        for junk in (b"GET / HTTP/1.0\r\n\r\n", bytes(range(256)) * 50, greeting + b"\x06" + b"\x7f" * 8):
            with socket.create_connection(("127.0.0.1", port), timeout=10) as stranger:
                stranger.sendall(junk)
                time.sleep(0.1)
    wait_until(lambda: job.node("server 0")["refused_connections"] > 0, "the count")
    step = job.status()["step"]
    wait_until(lambda: job.status()["step"] > step, "the job to go on")
    assert "server 0 has dropped 0 messages and refused" in lockstep("status", job.out)


def test_without_a_launcher_nodes_come_and_go_and_the_scheduler_is_missed(start):
    flags = [*ENDLESS, "--node_timeout=600"]
    scheduler, server, first, second = (start(role, *flags) for role in ("scheduler", "server", "worker", "worker"))
    scheduler.training()
    second.process.kill()
    scheduler.wait_for("was lost (its connection closed); its 1 slice is redone")
    second = start("worker", *flags)
    scheduler.wait_for("is back and runs 1 slice")
    server.process.kill()
    scheduler.wait_for("no server is left, so the job waits for server 0")
    server = start("server", *flags)
    scheduler.wait_for("went back to the checkpoint")
    scheduler.process.kill()
    for node in (server, first, second):
        assert "the scheduler" in node.finish(1, seconds=15).last_line


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_a_scheduler_that_is_started_again_takes_over_and_the_old_one_cannot_wake_up(launch, start, long_job, how):
    flags, reference = [*long_job[0], "--node_timeout=4"], long_job[1]
    first, server, worker, lost = start("scheduler", *flags), start("server"), start("worker"), start("worker")
    first.reach(30)
    assert len(journals_of(launch)) == 1
    held = first.process_of("worker 0")
    held.suspend()  # So that the job is still there.
    assert "has a scheduler already" in start("scheduler", *flags).finish(1).last_line
    first.process.send_signal(how)
    held.resume()
    lost.process.kill()
    if how == signal.SIGKILL:
        assert "--lr=0.5, since it was started with" in start("scheduler", *flags, "--lr=0.5").finish(2).last_line
    second, newcomer = start("scheduler", *long_job[0], "--resume=auto", out=first.out), start("worker")
    second.wait_for("takes over")
    first.finish(-signal.SIGKILL)
    for node in (second, server, worker, newcomer):
        node.finish()
    assert second.bits == reference.bits
    assert second.figures == reference.figures
    log = (second.out / "logs" / "scheduler.log").read_text()
    assert re.findall("Epoch.*Validation.*", log) == re.findall("Epoch.*Validation.*", reference.log)
    assert log.count("the new one takes over") == 1
    assert not journals_of(launch)


def test_the_port_for_weights_can_be_named_and_serves_a_successor(start, long_job):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        named = {"LOCKSTEP_WEIGHTS_PORT": str(probe.getsockname()[1])}
        assert named["LOCKSTEP_WEIGHTS_PORT"] in start("scheduler", **named).finish(1).last_line
    assert "must differ" in start("scheduler", LOCKSTEP_WEIGHTS_PORT=str(start.port)).finish(2).last_line
    flags, reference = long_job
    first, *others = start("scheduler", *flags, **named), start("server"), start("worker"), start("worker")
    first.reach(30)
    held = first.process_of("worker 0")
    held.suspend()  # So that the job is still there.
    ports = {c.laddr.port for c in psutil.Process(first.process.pid).net_connections() if c.status == "LISTEN"}
    first.process.kill()
    held.resume()
    assert ports == {start.port, int(named["LOCKSTEP_WEIGHTS_PORT"])}
    first.finish(-signal.SIGKILL)
    second = start("scheduler", *flags, out=first.out, **named)
    for node in (second, *others):
        node.finish()
    assert second.bits == reference.bits


def test_stop_waits_for_the_scheduler_that_takes_over(launch, start):
    first, *others = start("scheduler", *ENDLESS), start("server"), start("worker"), start("worker")
    first.training().process.kill()
    first.finish(-signal.SIGKILL)
    stop = launch.spawn([LOCKSTEP, "stop", first.out])
    time.sleep(0.5)
    for node in (start("scheduler", *ENDLESS, out=first.out), *others):
        node.finish(143)
    assert "Checkpoint of step" in stop.finish().log


def test_a_job_whose_nodes_are_all_killed_resumes_on_the_same_port(start, long_job):
    flags, reference = [*long_job[0], "--checkpoint_steps=10"], long_job[1]
    first, *others = start("scheduler", *flags), start("server"), start("worker"), start("worker")
    first.wait_for("Checkpoint of step 20")
    for node in (first, *others):
        node.process.kill()
        node.finish(-signal.SIGKILL)
    nodes = start("scheduler", "--resume", out=first.out), start("server"), start("worker"), start("worker")
    for node in nodes:
        node.finish()
    assert nodes[0].bits == reference.bits
    assert "Resuming from the checkpoint" in nodes[0].log


def test_a_scheduler_that_thaws_after_its_nodes_have_given_up_says_so(start):
    scheduler = start("scheduler", *ENDLESS, "--node_timeout=2")
    nodes = [start(role) for role in ("server", "worker", "worker")]
    scheduler.training().process.send_signal(signal.SIGSTOP)
    for node in nodes:
        assert "none has taken over" in node.finish(1).last_line
    scheduler.process.send_signal(signal.SIGCONT)
    assert re.search(r"error: this scheduler stood still for 1\d s, and its nodes exit", scheduler.finish(1).last_line)
    assert scheduler.log.count(" was lost ") <= len(nodes)


def test_starting_weights_may_be_deleted_while_the_workers_start(start, launch, small_job):
    flags, done = small_job
    (launch.folder / "w.safetensors").write_bytes(done.bits)
    scheduler = start("scheduler", *flags, "--init_from=w.safetensors")
    wait_until(scheduler.raw_status, "the scheduler")
    time.sleep(1)
    (launch.folder / "w.safetensors").unlink()
    for node in (start("server"), start("worker"), start("worker"), scheduler):
        node.finish()
    assert scheduler.bits == launch(*flags, f"--init_from={done.out}/model.safetensors").bits


def test_nodes_do_not_wait_for_ever(start):
    assert "could not reach the scheduler" in start("worker", "--start_timeout=1").finish(1).last_line
    scheduler, worker = start("scheduler", "--start_timeout=4"), start("worker")
    assert "worker 1 and server 0 did not register" in scheduler.finish(1).last_line
    worker.finish(1)


def test_data_that_differs_between_hosts_is_refused(start, tmp_path):
    scheduler = start("scheduler", "--data_train=train.npz")
    start("server")
    for seed in (0, 1):
        (tmp_path / str(seed)).mkdir()
        oracle.save_images(tmp_path / str(seed) / "train.npz", 10, seed)
        start("worker", cwd=tmp_path / str(seed))
    assert "train.npz differs between hosts" in scheduler.finish(2).last_line


def test_mistakes(start, launch):
    assert "LOCKSTEP_SECRET" in start("worker", LOCKSTEP_SECRET="").finish(2).last_line
    assert "DMLC_PS_ROOT_URI is not set" in start("server", DMLC_PS_ROOT_URI="").finish(2).last_line
    assert "DMLC_NUM_WORKER must be" in start("scheduler", DMLC_NUM_WORKER="two").finish(2).last_line
    assert (
        "DMLC_PS_ROOT_URI is not set"
        in launch.spawn([LOCKSTEP, "node"], env={"DMLC_ROLE": "server"}).finish(2).last_line
    )
    scheduler = start("scheduler")
    start("server", DMLC_INTERFACE="eth99").finish(2)
    assert "lo" in scheduler.finish(2).last_line.partition("the interfaces with an address are")[2]
