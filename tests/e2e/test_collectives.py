"""torch.distributed's back end on Lockstep's servers."""

import re
import sys
import textwrap
import time

import pytest
from support.jobs import lockstep, needs_python_package, script, wait_until
from support.scripts import SCRIPTS

pytestmark = needs_python_package

START = """import os, sys, time, datetime, pathlib, torch, torch.distributed as dist, lockstep.torch
from torch.nn.parallel import DistributedDataParallel as DDP
dist.init_process_group("lockstep")
rank = dist.get_rank()
dist.barrier()
pathlib.Path("begun").touch()
"""


def ranks(launch, body, *flags, **options):
    """The body begins at line 7, or at line 8 after a line break."""
    return script(launch, START + textwrap.dedent(body), "-n", 2, *flags, **options)


@pytest.mark.parametrize(("seed", "flags"), [(0, ["-s", 2]), (1000, ["-s", 1, "--transport=tcp"])])
def test_every_collective_matches_gloo(launch, seed, flags):
    job = launch("-n", 3, *flags, sys.executable, SCRIPTS / "collectives.py", seed, 400)
    assert job.log.count("12 kinds of call match") == 3
    assert job.last_line.endswith("every rank has finished")


MISTAKES = {
    "an extra batch": (
        """
        model = DDP(torch.nn.Linear(2, 2))
        for _ in range(4 + rank):
            model(torch.ones(2)).sum().backward()
        """,
        r"rank 1 waits in all_reduce\(SUM\) of float32 \[6\] at script0.py:10 for rank 0, which exited without",
    ),
    "an extra batch before a barrier": (
        """
        model = DDP(torch.nn.Linear(2, 2))
        for _ in range(4 + rank):
            model(torch.ones(2)).sum().backward()
        dist.barrier()
        """,
        r"different calls: .* rank 0 is in barrier at script0.py:11, but rank 1 in all_reduce.* at script0.py:10",
    ),
    "a skipped collective": (
        """
        if rank == 0:
            dist.all_reduce(torch.ones(3))
        dist.destroy_process_group()
        time.sleep(600)
        """,
        r"rank 0 is in all_reduce\(SUM\) of float32 \[3\] at script0.py:9, but rank 1 in destroy_\w+ at script0.py:10",
    ),
    "different shapes": (
        "dist.all_reduce(torch.ones(2 + rank, 3 - rank))",
        r"rank 0 is in all_reduce\(SUM\) of float32 \[2, 3\] .* rank 1 in all_reduce\(SUM\) of float32 \[3, 2\]",
    ),
    "groups in different orders": (
        """
        groups = [dist.new_group(), dist.new_group()]
        dist.barrier(groups[rank])
        """,
        r"in different groups: rank 0 waits in barrier at script0.py:9 for rank 1 \(in a group of ranks 0 and 1\) and "
        r"rank 1 waits .* \(in another group of ranks 0 and 1\)",
    ),
    "a group's timeout": (
        """
        group = dist.new_group(timeout=datetime.timedelta(seconds=1))
        time.sleep(600 * rank)
        dist.barrier(group)
        """,
        r"rank 0 waits in barrier at script0.py:10 for rank 1, and gives up after 1(.0)? s \(the group's timeout\)",
    ),
    "an exit in the middle of a call": (
        """
        time.sleep(600 * rank)
        try:
            dist.barrier(async_op=True).wait(datetime.timedelta(seconds=0.2))
        except RuntimeError:
            sys.exit(1)
        """,
        "rank 0 failed first: .* exited with status 1",
    ),
    "an exception before a barrier": (
        """
        try:
            assert rank == 0, "no such file"
            dist.all_reduce(torch.ones(3))
        finally:
            dist.barrier()
        """,
        "but rank 1 in barrier at script0.py:12 while it handles AssertionError: no such file",
    ),
    "an exception": (
        """
        assert rank == 0, "no such file"
        dist.barrier()
        """,
        "rank 1 failed first: .* exited with status 1 after AssertionError: no such file",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_ends_the_job_with_its_cause(launch, mistake):
    body, cause = MISTAKES[mistake]
    job = ranks(launch, body, expect=1)
    assert re.search(cause, job.last_line), job.log
    assert time.time() - (launch.folder / "begun").stat().st_mtime < 10
    assert job.log.count("Traceback") == mistake.startswith("an exception")


def test_polling_a_call_that_has_failed_raises(launch):
    body = """
        work = dist.all_reduce(torch.ones(2 + rank), async_op=True)
        while not work.is_completed():
            pass
        open("went on", "w").close()
    """
    assert "different calls" in ranks(launch, body, expect=1).last_line
    assert not (launch.folder / "went on").exists()


def test_ddps_features_give_gloos_weights(launch):
    job = ranks(
        launch,
        """
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
        from torch.distributed.optim import ZeroRedundancyOptimizer

        def trained(group, feature):
            torch.manual_seed(rank)
            net = torch.nn.Sequential(torch.nn.Linear(40, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 40))
            options = {feature: True} if feature in ("find_unused_parameters", "static_graph") else {}
            model = DDP(net, process_group=group, bucket_cap_mb=0.01 if feature != "powerSGD" else 25, **options)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            if feature == "zero":
                optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, group, lr=0.01)
            if feature == "fp16":
                model.register_comm_hook(group, default_hooks.fp16_compress_hook)
            if feature == "powerSGD":
                state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
                model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
            with model.join(enable=feature == "join"):
                for _ in range(5 + 3 * rank * (feature == "join")):
                    optimizer.zero_grad()
                    model(torch.randn(8, 40)).square().mean().backward()
                    optimizer.step()
            return list(net.parameters())

        gloo = dist.new_group(backend="gloo")
        for feature in ("join", "find_unused_parameters", "static_graph", "zero", "fp16", "powerSGD"):
            torch.testing.assert_close(trained(dist.group.WORLD, feature), trained(gloo, feature), rtol=0, atol=0)
            print(feature, "matches")
        """,
    )
    assert job.log.count(" matches\n") == 12


def test_a_callback_may_make_calls_and_wait_for_them(launch):
    """With buckets of one size, calls in another order on one rank would be mixed up without an error."""
    job = ranks(
        launch,
        """
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        total = lambda x: dist.all_reduce(x, async_op=True).get_future()

        def twice(group, bucket):
            return default_hooks.allreduce_hook(group, bucket).then(lambda mean: total(mean.value()).wait()[0] / 2)

        def trained(hook):
            torch.manual_seed(rank)
            net = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(4)))
            for weights in net.parameters():
                weights.register_hook(lambda _: time.sleep(0.02 * rank))
            model = DDP(net, bucket_cap_mb=0.001)
            model.register_comm_hook(None, hook)
            for _ in range(5):
                model(torch.randn(8, 64)).square().mean().backward()
            return [weights.grad for weights in net.parameters()]

        torch.testing.assert_close(trained(twice), trained(default_hooks.allreduce_hook), rtol=0, atol=0)
        time.sleep(0.2 * rank)
        print(total(torch.ones(1)).then(lambda first: total(first.value()[0]).wait()).wait())
        """,
    )
    assert job.log.count("[tensor([4.])]") == 2


def test_unusual_programs_get_the_right_sums_and_end_well(launch):
    body = """
        import signal
        time.sleep(0.2 * rank)
        dist.all_reduce(flat := torch.arange(2.0) + 1, async_op=True)
        dist.reduce_scatter_tensor(flat[1 - rank :][:1], flat)
        assert flat[1 - rank] == 4 * (rank + 1)

        x, y = torch.ones(1), torch.ones(2)
        signal.signal(signal.SIGALRM, lambda *_: dist.all_reduce(y))
        time.sleep(0.6) if rank else signal.setitimer(signal.ITIMER_REAL, 0.1)
        dist.all_reduce(x)
        rank and dist.all_reduce(y)
        assert x[0] == y[1] == 2

        # So many pieces at once can overflow a shortcut.
        groups, sums = [dist.new_group() for _ in range(600)], torch.arange(600.0)
        for work in [dist.all_reduce(sums[i], group=group, async_op=True) for i, group in enumerate(groups)]:
            work.wait()
        assert torch.equal(sums, 2 * torch.arange(600.0))
        os._exit(0)
        """
    (launch.folder / "unusual.py").write_text(START + textwrap.dedent(body))
    job = launch("-n", 2, "-s", 1, f"{sys.executable} unusual.py && sleep 2 && echo uploaded")
    assert job.log.count("uploaded") == 2


def test_what_it_lacks_is_refused_by_name_and_the_job_goes_on(launch):
    job = ranks(
        launch,
        """
        x = torch.ones(2)
        for call in (
            lambda: dist.send(x, 1 - rank),
            lambda: dist.irecv(x, 1 - rank),
            lambda: dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 1 - rank)]),
            lambda: dist.all_to_all_single(x.clone(), x, [0, 2], [0, 2]),
            lambda: dist.all_reduce(x.to_sparse()),
            lambda: dist.all_reduce(x, dist.ReduceOp.BAND),
            lambda: dist.all_gather([x], x),
        ):
            try:
                call()
            except lockstep.UsageError as error:
                print(error)
        dist.all_reduce(x)
        dist.destroy_process_group()
        # At the same port, rank 1 could still reach the old group's store.
        dist.init_process_group("lockstep", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        dist.all_reduce(x)
        print(x)
        """,
    )
    refusals = ["has no send", "has no recv", "has no send", "has no all_to_all", "torch.sparse_coo"]
    refusals += ["no ReduceOp.BAND for torch.float32", "all_gather needs a list of 2 tensors", "tensor([4., 4.])"]
    for line, words in zip((job.out / "logs" / "worker-1.log").read_text().splitlines(), refusals, strict=True):
        assert words in line


def test_status_shows_who_waits_for_whom_and_a_lost_server_restarts_all_ranks(launch):
    body = """
        time.sleep(600 * rank * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"))
        dist.all_reduce(x := torch.ones(3))
        print(x)
        """
    job = ranks(launch, body, "--max_restarts=1", start=True)
    wait_until((launch.folder / "begun").exists, "the ranks")
    wait_until(lambda: "all_reduce" in job.node("worker 0").get("call", ""), "the call")
    wait_until(lambda: job.node("worker 0")["waiting_for"] == ["worker 1"], "the wait")
    assert "worker 0 (rank 0) is in all_reduce(SUM) of float32 [3] at script0.py:9" in lockstep("status", job.out)
    job.process_of("server 0").kill()
    assert re.search(r"server 0 .*was lost.*all ranks start again \(1 of 1\)", job.finish().log)
    assert job.log.count("tensor([2., 2., 2.])") == 2


def test_ranks_can_still_make_calls_after_sigterm(launch):
    body = """
        import signal
        signals = []
        signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
        print("training", flush=True)
        while not signals:
            time.sleep(0.01)
        time.sleep(1.5)
        dist.all_reduce(x := torch.ones(1))
        print("saved", x)
        """
    job = ranks(launch, body, start=True).wait_for("] training", 2)
    job.process.terminate()
    assert job.finish(143).log.count("saved tensor([2.])") == 2


def test_inexact_flags_are_refused(launch):
    assert "cannot run with --gc_type" in ranks(launch, "", "--gc_type=fp16", expect=2).last_line
