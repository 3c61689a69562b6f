"""Jobs across network namespaces, through real sshd."""

import re
import signal
import sys
import time

import pytest
import torch
from support import oracle
from support.cluster import Cluster
from support.frameworks import copy_scripts, weights_of, weights_under_torchrun
from support.jobs import ENDLESS, LOCKSTEP, ROOT, SANITIZER, assert_gone, lockstep, wait_until
from support.system import require_packages, require_root, run


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require_root("to make network namespaces")
    require_packages("openssh-server", "openssh-client", "iproute2", "nftables")
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def over_ssh(cluster, launch):
    def start(hosts, *flags, **options):
        (launch.folder / "hosts").write_text(hosts)
        return launch.start("-H", "hosts", cluster.ssh, *flags, prefix=cluster.inside("head"), **options)

    return start


def test_three_hosts_give_the_local_bits_over_tcp(cluster, over_ssh, small_job):
    flags, alone = small_job
    hosts = f"node-a slots=2\nalias-b\nroot@[{cluster.address6('c')}]:2222  # by address\n"
    job = over_ssh(hosts, "-n", 4, "-s", 3, *flags).finish()
    assert job.bits == alone.bits
    assert "shared memory on 4 of 12 links and TCP on the others" in job.log
    assert [job.node(f"worker {rank}")["host"] for rank in (0, 1, 3)] == ["node-a", "alias-b", "node-a"]
    assert all(job.node(f"worker {rank}")["tcp_bytes"] > 0 for rank in range(4))
    assert f"listens at {cluster.address('b')}:" in (job.out / "logs" / "server-1.log").read_text()
    assert "info:" not in job.log
    assert "Copying Lockstep" not in over_ssh(hosts, *flags).finish().log


def test_a_ddp_script_across_two_hosts_gives_torchruns_weights(launch, over_ssh):
    copy_scripts(launch.folder)
    program = launch.folder / "with_ddp.py"
    expected = weights_under_torchrun(launch, program, 2)
    for back_end in ["gloo"] if SANITIZER else ["gloo", "lockstep"]:
        if back_end == "lockstep":
            program.write_text("import lockstep.torch\n" + program.read_text().replace("gloo", back_end))
        job = over_ssh("node-a\nalias-b\n", "--threads=1", sys.executable, program, back_end).finish()
        assert f"[worker 1] rank 1 of 2 on {back_end}" in job.log
        torch.testing.assert_close(weights_of(launch.folder, back_end, 2), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("first", "name"), [("node-a", "a"), ("localhost", "head")])
def test_a_hosts_ranks_are_consecutive_and_all_reach_rank_0(cluster, over_ssh, first, name):
    show = "echo $RANK $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR $GLOO_SOCKET_IFNAME"
    job = over_ssh(f"{first}\nnode-b\n", "-n", 3, show).finish()
    address, interface = cluster.address(name), "switch" if name == "head" else "eth0"
    assert sorted(re.findall(r"\[worker (.*)", job.log)) == [
        f"0] 0 0 2 0 {address} {interface}",
        f"1] 2 0 1 1 {address} eth0",
        f"2] 1 1 2 0 {address} {interface}",
    ]


def test_after_sigterm_on_all_hosts_a_job_resumes_from_a_mirror_on_another(cluster, launch, over_ssh, long_job):
    flags, reference = long_job
    mirror = cluster.home("c") / "my mirror"
    flags = [*flags, f"--mirror=node-c:{mirror}", "--resume=auto"]
    job = over_ssh("node-a\nalias-b\n", *flags).reach(30)
    for process in cluster.job_processes("a") + cluster.job_processes("b"):
        process.terminate()
    reached = job.terminate_all()
    job.finish(143)
    assert (mirror / "checkpoints" / job.checkpoints[-1].name).exists(), job.log
    resumed = over_ssh("node-a\n", *flags).finish()
    assert resumed.out != job.out
    assert int(re.search(r"Resuming from the checkpoint of step (\d+)", resumed.log)[1]) >= reached
    assert resumed.bits == reference.bits
    assert resumed.figures == reference.figures


def test_a_host_whose_agent_gets_sigterm_leaves_after_a_checkpoint_and_comes_back(over_ssh):
    job = over_ssh("node-a\nalias-b\n", *ENDLESS, "--checkpoint_steps=1000000").training()
    agent = job.process_of("worker 1").parent()
    agent.terminate()
    job.wait_for("is back")
    assert re.search(r"(?s)got SIGTERM.*Checkpoint of step.*was lost \(it got SIGTERM\)", job.log)
    assert "(2 of 3)" not in job.log
    assert_gone([agent])


def test_hosts_cannot_see_the_checkout(over_ssh):
    assert (
        "[worker 0] files: 0\n" in over_ssh("node-a\n", "-n", 1, f"echo files: $(ls -A '{ROOT}' | wc -l)").finish().log
    )


def test_a_damaged_copy_is_replaced(cluster, over_ssh):
    over_ssh("node-a\n", "--num_epochs=0").finish()
    next(cluster.home("a").glob(".cache/lockstep/trees/*/lib/libdnnl*")).unlink()
    assert "Copying Lockstep to node-a" in over_ssh("node-a\n", "--num_epochs=0").finish().log
    assert len(list(cluster.home("a").glob(".cache/lockstep/trees/*"))) == 1


@pytest.mark.parametrize("name", ["node-head", "fd77::1"])
def test_a_scheduler_given_by_name_or_by_ipv6_address(cluster, over_ssh, small_job, name):
    flags, alone = small_job
    job = over_ssh("node-a\nnode-b\n", f"--scheduler_host={name}", "--encrypt", *flags).finish()
    assert job.bits == alone.bits
    address = f"[{cluster.address6('a')}]" if ":" in name else cluster.address("a")
    assert f"listens at {address}:" in (job.out / "logs" / "server-0.log").read_text()


def test_arguments_arrive_unchanged(over_ssh):
    arguments = ["a  b", "it's", '"$HOME"', "$(touch x)`id`", "*", "\\", ""]
    job = over_ssh(
        "node-a\nnode-b\n", "-n", 2, "--env", "A=$B 'c'", "sh", "-c", 'printf "<%s>" "$A" "$@"', "sh", *arguments
    ).finish()
    assert "[worker 1] <$B 'c'>" + "".join(f"<{argument}>" for argument in arguments) + "\n" in job.log


def test_the_working_folder_is_copied_to_one_host_for_two_workers(cluster, over_ssh, tmp_path):
    oracle.save_images(tmp_path / "train.npz", 20)
    before = (tmp_path / "train.npz").read_bytes()
    flags = ["-n", 2, "-s", 2, "--data_train=train.npz", "--num_epochs=1"]
    target = cluster.home("a") / "my job's $files"
    over_ssh("node-a\n", *flags, "--sync-dst-dir", target).finish()
    assert (target / "train.npz").read_bytes() == before
    assert not (target / "run0").exists()
    # On a shared file system the target may be the working folder itself.
    over_ssh("node-a\n", *flags, "--sync-dst-dir", tmp_path).finish()
    assert (tmp_path / "train.npz").read_bytes() == before
    assert not list(tmp_path.glob(".lockstep*"))
    failed = over_ssh("node-a\n", *flags, "--sync-dst-dir", "/proc/nowhere").finish(1)
    assert "node-a: cannot copy the working folder" in failed.last_line


def test_every_problem_is_reported_at_once_by_host(cluster, over_ssh, tmp_path):
    oracle.save_images(tmp_path / "shard1.npz", 4)
    nft = ["ip", "netns", "exec", cluster.namespace("c"), "nft"]
    run(
        *nft,
        "-f",
        "-",
        input="table inet wall { chain in { type filter hook input priority 0; "
        f"ip saddr {cluster.address('b')} tcp flags == syn drop; }}; }}",
    )
    try:
        hosts = "node-a\nnode-b\nnode-c\nnode-a:4\nnobody-here@node-b\n"
        job = over_ssh(hosts, "-n", 5, "-s", 3, "--data_train=shard{rank}.npz", "--node_timeout=3").finish(1)
    finally:
        run(*nft, "delete table inet wall")
    for pattern in [
        r"node-a: cannot read shard0.npz",
        r"node-c: cannot read shard2.npz",
        r"node-b: cannot reach the servers on node-c",
        r"node-a:4: cannot log in: .*refused.*slots=4",
        r"nobody-here@node-b: cannot log in: .*Permission denied",
    ]:
        assert re.search(pattern, job.log), job.log
    assert "5 problems" in job.last_line
    assert "[scheduler]" not in job.log


def test_an_unreachable_scheduler_and_an_unknown_interface_are_named(over_ssh):
    job = over_ssh("node-a\n", "--scheduler_host=172.31.0.1", "--node_timeout=2").finish(1)
    assert re.search(r"node-a: .*could not reach the scheduler's host at 172.31.0.1", job.last_line)
    job = over_ssh("node-a\n", "--env-server=DMLC_INTERFACE:ib0").finish(2)
    assert "node-a: DMLC_INTERFACE is 'ib0', but the interfaces with an address are decoy, eth0, lo" in job.last_line


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL], ids=lambda how: how.name)
def test_no_process_outlives_the_launcher(cluster, over_ssh, how):
    job = over_ssh("node-a\nnode-b\n", *ENDLESS, "trap '' TERM; (setsid sleep 600 &); lockstep-worker").training()
    family = job.descendants() + cluster.job_processes("a") + cluster.job_processes("b")
    assert sum(process.name() == "sleep" for process in family) == 2
    job.process.send_signal(how)
    assert_gone(family, seconds=5)


def test_a_cut_cable_ends_the_far_side_and_changes_no_bit(cluster, over_ssh, long_job):
    flags = [*long_job[0], "--node_timeout=3", "--checkpoint_steps=50", "(setsid sleep 600 &); lockstep-worker"]
    job = over_ssh("node-a\nnode-b\n", *flags).training()
    far_side = cluster.job_processes("b")
    cluster.ip("head", "link set to-b down")
    try:
        assert_gone(far_side, seconds=3 + 5)
        assert job.finish().bits == long_job[1].bits
    finally:
        cluster.ip("head", "link set to-b up")
    assert job.figures == long_job[1].figures
    assert "worker 1 on node-b was lost" in job.log
    assert "with 1 server, and replays" in job.log


def test_a_short_cut_loses_nothing_and_after_a_long_one_the_host_comes_back(cluster, over_ssh):
    job = over_ssh("node-a\nnode-b\n", *ENDLESS, "--node_timeout=4", "--max_restarts=9").training()
    for is_long in (False, True):
        cluster.ip("head", "link set to-b down")
        try:
            job.wait_for("was lost") if is_long else time.sleep(1)
        finally:
            cluster.ip("head", "link set to-b up")
        job.reach(job.step() + 100)
        assert ("was lost" in job.log) == is_long
    job.wait_for("worker 1 on node-b is back and runs 1 slice")


def test_another_host_joins(cluster, over_ssh, launch, long_job):
    job = over_ssh("node-a\n", *long_job[0], "--node_timeout=100").training()
    first = job.process_of("worker 0")
    first.suspend()  # So that the job is still there.
    (launch.folder / "more").write_text("node-c slots=2\n")
    guests = launch.spawn([*cluster.inside("head"), LOCKSTEP, "join", job.out, "-H", "more"])
    job.wait_for("on node-c has joined and runs", 2)
    first.resume()
    assert job.finish().bits == long_job[1].bits
    guests.finish()
    wait_until(lambda: not cluster.job_processes("c"), "the host to be empty", 5)


def test_a_cut_between_two_hosts_alone_does_not_hang(cluster, over_ssh):
    job = over_ssh("node-a\nnode-b\n", *ENDLESS, "--node_timeout=3", "--max_restarts=0").training()
    cluster.ip("a", f"route add blackhole {cluster.address('b')}")
    try:
        assert "cannot reach server" in job.finish(1, seconds=40).last_line
    finally:
        cluster.ip("a", f"route delete blackhole {cluster.address('b')}")
    wait_until(lambda: not cluster.job_processes("a") + cluster.job_processes("b"), "the hosts to be empty", 5)


def test_a_dry_run_says_what_would_run_where(tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbf# cluster\r\n\r\nme@big:2222 slots=3\r\n[::1]:22 slots=1\r\n")
    (tmp_path / "bin").mkdir()  # With no ssh in it.
    plan = lockstep(
        "launch",
        "-H",
        "hosts",
        "--dry-run",
        "--ssh_option=User=x",
        "python",
        "my script.py",
        cwd=tmp_path,
        env={"PATH": "bin"},
    )
    workers = re.findall(r"^worker \d on (.*): python 'my script.py'$", plan, re.MULTILINE)
    assert workers == ["me@big:2222", "[::1]:22", "me@big:2222", "me@big:2222"]
    assert "ssh -p 2222 -l me -o User=x" in plan
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bin", "hosts"]
    assert "too few for 5 workers" in lockstep("launch", "-H", "hosts", "-n5", "--dry_run", cwd=tmp_path, expect=2)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_other_hosts_find_a_scheduler_that_takes_over(over_ssh, long_job, how):
    flags, reference = long_job
    job = over_ssh("node-a\nnode-b\n", *flags, f"--node_timeout={8 if SANITIZER else 3}").reach(30)
    job.process_of("scheduler").send_signal(how)
    assert job.finish().bits == reference.bits
    assert job.figures == reference.figures
    assert job.log.count(" was lost ") == job.log.count("the new one takes over") == 1


def test_a_checkpoint_that_fills_a_slow_link_for_longer_than_the_timeout_silences_no_node(cluster, over_ssh, launch):
    (launch.folder / "wide.model").write_text(
        'input { name: "data" }\nlayer { flatten {} }\nlayer { dense { units: 3200 } }\n'
        "layer { dense { units: 10 } }\nloss { type: cross_entropy }\n"
    )
    flags = ["--model=wide.model", "--optimizer=adam", "--lr=0.0001", "--benchmark", "--image_shape=1,28,28"]
    flags += ["--num_examples=8", "--num_epochs=1", "--node_timeout=3", "-n", 1, "-s", 1]
    shape = ["tc", "-n", cluster.namespace("a"), "qdisc"]
    run(*shape, "add", "dev", "eth0", "root", "tbf", "rate", "40mbit", "burst", "64kb", "latency", "20ms")
    try:
        job = over_ssh("node-a\n", *flags).finish()
    finally:
        run(*shape, "delete", "dev", "eth0", "root")
    assert sum(path.stat().st_size for path in job.checkpoints[-1].iterdir()) * 8 > 6 * 40e6
    assert "was lost" not in job.log


def test_a_firewall_before_the_port_for_weights_is_named(cluster, over_ssh):
    job = over_ssh("node-a\n", *ENDLESS, "--node_timeout=2", "--max_restarts=1", "-n", 1, "-s", 1).training()
    sockets = run(*cluster.inside("head"), "ss", "-Hltnp").splitlines()
    ports = {
        int(line.split()[3].rpartition(":")[2]) for line in sockets if f"pid={job.node('scheduler')['pid']}," in line
    }
    (port,) = ports - {job.status()["port"]}
    cluster.ip("a", f"rule add ipproto tcp dport {port} prohibit")
    try:
        job.process_of("server 0").kill()
        job.finish(1)
    finally:
        cluster.ip("a", f"rule delete ipproto tcp dport {port} prohibit")
    assert re.search(rf"server 0 .* cannot reach the scheduler's port for weights, .*:{port}, for 13 s", job.last_line)
