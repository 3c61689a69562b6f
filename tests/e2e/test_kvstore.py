"""The bare kvstore, from Python."""

import json
import subprocess
import sys
import textwrap

import pytest
from safetensors.numpy import load_file
from support.jobs import TREE, lockstep, needs_python_package, script

START = """
import os, sys, time
import numpy as np
import lockstep
from numpy.testing import assert_allclose, assert_array_equal
kv = lockstep.create(os.environ.get("STORE", "dist_sync"))
rank = kv.rank
"""


@pytest.fixture
def run(launch):
    if needs_python_package.args[0]:
        pytest.skip(needs_python_package.kwargs["reason"])
    return lambda body, *flags, **options: script(launch, START + textwrap.dedent(body), *flags, **options)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_round_sums_the_pushes_of_keys_in_any_order(run, transport):
    body = """
        shapes = {"one": (), 7: (3, 5), "large": (3_000_001,), "larger": (1100, 5000)}
        for key, shape in shapes.items():
            assert_array_equal(kv.broadcast(key, np.full(shape, 5 + rank)), np.full(shape, 5))
        keys = list(shapes)[rank:] + list(shapes)[:rank]
        ramp = lambda key: np.arange(np.prod(shapes[key]), dtype=np.float32).reshape(shapes[key]) % 1001
        for round in range(1, 4):
            for key in keys:
                kv.push(key, ramp(key) * (rank + round), priority=rank)
            for key, value in zip(keys, kv.pull(keys)):
                assert_array_equal(value, ramp(key) * (3 + 3 * round))
        outs = [np.empty(shapes[key]).T.copy().T for key in keys]
        handle = kv.pushpull_async(keys, [ramp(key) for key in keys], out=outs)
        while not handle.done():
            time.sleep(0.001)
        assert_array_equal(outs[0], 3 * ramp(keys[0]))
        own = kv.buffer("large")
        own[:] = rank
        assert_array_equal(kv.pushpull("large", own, out=np.empty_like(own)), 3)
        print("checked", kv.num_workers, kv.num_servers, lockstep.local_rank() == rank)
    """
    assert run(body, "-n", 3, "-s", 2, f"--transport={transport}").log.count("checked 3 2 True") == 3


@pytest.mark.parametrize("flags", [["--transport=auto"], ["--transport=tcp"], ["--transport=tcp", "--gc_type=fp16"]])
def test_long_lists_of_small_keys_meet_single_calls_in_any_order(run, flags):
    body = """
        sizes = [1024] * 300 + [1025 if key % 97 == 0 else 1 + key % 40 for key in range(600)]
        sizes[400] = 300_000
        keys = list(range(len(sizes)))
        ramps = [(np.arange(size, dtype=np.float32) + key) % 61 for key, size in enumerate(sizes)]
        kv.init(keys, ramps)
        for ramp in ramps[::3]:
            ramp.flags.writeable = False
        outs = [np.empty(size, [np.float32, np.float64][key % 2]) for key, size in enumerate(sizes)]
        for round in (1, 2):
            values = ramps if rank + round == 1 else [ramp * (rank + round) for ramp in ramps]
            if rank == 0:
                kv.pushpull(keys, values, out=outs)
            elif rank == 1:
                kv.push(keys[::-1], values[::-1])
                kv.pull(keys, out=outs)
            else:
                for handle in [kv.pushpull_async(*each, priority=each[0] % 3) for each in zip(keys, values, outs)]:
                    handle.wait()
            for ramp, out in zip(ramps, outs):
                assert_array_equal(out, ramp * (3 + 3 * round))
        kv.init_rows("table", (2, 2))
        for last, value in [("missing", ramps[1]), (1, ramps[400]), ("table", np.ones((2, 2)))]:
            try:
                kv.push([0, last], [ramps[0], value])
            except lockstep.UsageError:
                print("refused")
        assert_array_equal(kv.pull(0), 9 * ramps[0])
        kv.push([5, 5], [ramps[5], 2 * ramps[5]])
        assert_array_equal(kv.pull([5, 5]), [6 * ramps[5]] * 2)
        assert kv.pushpull_async([], []).done()
    """
    assert run(body, "-n", 3, "-s", 2, *flags).log.count("refused") == 9


def test_pushes_that_wait_together_keep_the_rates_that_they_were_made_with(run):
    body = """
        keys = list(range(6))
        kv.init(keys, [np.zeros(3)] * 6)
        # Each push waits behind a pull of its key, and one answer frees them all.
        kv.pull_async(keys, [np.empty(3, np.float32) for _ in keys])
        kv.push(0, np.ones(3))
        for key in keys[1:]:
            kv.set_optimizer("sgd", lr=key)
            kv.push(key, np.ones(3))
        assert_array_equal(np.array(kv.pull(keys))[:, 0], [2, -2, -4, -6, -8, -10])
        print("checked")
    """
    assert run(body, "-n", 2, "-s", 1, "--transport=tcp").log.count("checked") == 2


@pytest.mark.parametrize("size", [3, 300_000])
def test_keys_of_a_list_that_share_an_array_take_turns(run, size):
    body = f"""
        keys = list("abc")
        kv.init(keys, [np.zeros({size})] * 3)
        for _ in range(20):
            shared = np.ones({size}, np.float32)
            kv.pushpull(keys, [shared] * 3)
            assert [np.unique(value).tolist() for value in kv.pull(keys)] == [[2], [4], [8]]
            kv.pushpull(keys, [np.full({size}, value) for value in (1, 2, 3)], out=[shared] * 3)
            assert_array_equal(shared, 6)
        print("checked")
    """
    assert run(body, "-n", 2, "-s", 2).log.count("checked") == 2


def test_a_refused_init_changes_nothing_and_whole_numbers_must_fit_their_out(run):
    body = """
        import pytest, torch
        for keys, last in ((["a", "b"], np.zeros(0)), (["a", "a"], np.zeros(2)), (["a", "b"], None)):
            with pytest.raises(lockstep.UsageError, match="the key '[ab]'|entry 1 of the list"):
                kv.init(keys, [np.zeros(2), last])
        kv.init(["a", "b"], [np.array([7, 300]), np.array([1, 0.5])])
        assert kv.pull("a", np.zeros(2, int)).tolist() == kv.pull("a", torch.zeros(2).long()).tolist() == [7, 300]
        for key, out in (("a", np.zeros(2, np.uint8)), ("b", np.zeros(2, int)), ("b", torch.zeros(2).long())):
            with pytest.raises(lockstep.Error, match="does not fit") as caught:
                kv.pull(key, out)
            assert not isinstance(caught.value, lockstep.UsageError)  # That would say that nothing has happened.
            assert not out.any()
        print("checked")
    """
    assert "checked" in run(body, "-n", 1).log


def test_an_interrupted_list_keeps_its_arrays_and_what_it_has_begun(run):
    body = """
        import signal, threading, weakref
        kv.init(["a", "b"], [0, 0])
        if rank == 0:
            while not os.path.exists("interrupted"):
                time.sleep(0.01)
            assert kv.pushpull(["a", "b"], [1, 1], out=[np.empty(()), np.empty(())]) == [3, 2]
        else:
            kv.push("b", 1)
            outs = [np.zeros((), np.float32), np.full((), 7.0)]
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                kv.pushpull(["a", "b"], [2, 5], out=outs)
            except KeyboardInterrupt:
                open("interrupted", "w").close()
            first = weakref.ref(outs.pop(0))
            held = first()
            kv.wait_all()
            print("after the interruption", held, outs[0], kv.pull("b"))
    """
    assert "after the interruption 3.0 7.0 2.0" in run(body, "-n", 2).log


def test_optimizers_follow_pytorch_and_survive_save_and_load(run, launch):
    body = """
        import torch
        for name, make, settings in [
            ("sgd", torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.01}),
            ("sgd", torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
            ("adam", torch.optim.Adam, {"betas": (0.8, 0.9), "weight_decay": 0.01}),
            ("adamw", torch.optim.AdamW, {}),
            ("adagrad", torch.optim.Adagrad, {}),
        ]:
            torch.manual_seed(0)
            key, weight = "-".join([name, *settings]), torch.randn(300_001, requires_grad=True)
            optimizer = make([weight], lr=0.1, **settings)
            kv.init(key, weight)
            kv.set_optimizer(name, lr=0.1, **settings)
            mine = torch.empty_like(weight)
            for step in range(6):
                gradients = torch.randn(2, len(weight))
                if step == 3:
                    if rank == 0:
                        kv.save("state.safetensors")
                    kv.pushpull(key, gradients[rank], out=mine)
                    kv.load("state.safetensors")
                    kv.set_learning_rate(0.01)
                    optimizer.param_groups[0]["lr"] = 0.01
                kv.pushpull(key, gradients[rank], out=mine)
                weight.grad = gradients.sum(0)
                optimizer.step()
            torch.testing.assert_close(mine, weight.detach(), rtol=1e-4, atol=1e-4)
    """
    run(body, "-n", 2, "-s", 2)
    assert load_file(launch.folder / "state.safetensors")["adam-betas-weight_decay:updates"] == 6


def test_tables_are_lazy_and_take_ids_of_64_bits(run):
    body = """
        kv.init_rows("zeros", shape=(2**33, 3))
        ids = [2**33 - 1, 5, 2**32 + rank, 5]
        kv.push("zeros", np.arange(12).reshape(4, 3), row_ids=ids)
        assert_array_equal(kv.row_sparse_pull("zeros", row_ids=[5, 9, 2**32, 5])[:, 0], [24, 0, 6, 24])

        kv.init_rows("seeded", shape=(50_000, 40), seed=3)
        everything = np.arange(50_000)
        before = kv.row_sparse_pull("seeded", row_ids=everything)
        assert abs(before.std() - 1) < 0.01
        kv.set_optimizer("sgd", lr=1, momentum=0.5, weight_decay=0.1)
        kv.push("seeded", np.ones((25_000, 40)), row_ids=everything[::2])
        kv.push("seeded", np.ones((rank, 40)), row_ids=[0] * rank)
        after = kv.row_sparse_pull("seeded", row_ids=everything)
        assert_array_equal(after[1::2], before[1::2])
        assert_allclose(after[2::2], 0.9 * before[2::2] - 2, atol=1e-5)
        once = 0.9 * before[0] - 2
        assert_allclose(after[0], once - (0.5 * (2 + 0.1 * before[0]) + 1 + 0.1 * once), atol=1e-5)
        print("first", before[49_999, 0])
    """
    firsts = [
        line.split()[-1] for s in (1, 3) for line in run(body, "-n", 2, "-s", s).log.splitlines() if "first" in line
    ]
    assert len(firsts) == 4
    assert len(set(firsts)) == 1


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_uneven_loops_finish(run, transport):
    body = """
        if rank == 3:
            os._exit(0)
        kv.init(["w", "large"], [np.zeros(1), np.zeros(6_000_000)])
        for lap in range(2):
            sums = [kv.pushpull("w", np.ones(1))[0] for _ in range(2 * rank + 1)]
            assert sums == [3, 2, 2, 1, 1][: len(sums)], sums
            if rank == lap:
                kv.push("large", np.full(6_000_000, 1 + lap))
            kv.barrier()
            assert_array_equal(kv.pull("large"), 1 + lap)
        for _ in range(rank):
            kv.push("large", np.full(6_000_000, rank))
        if rank == 2:
            assert_array_equal(kv.pull("large"), 2)
    """
    assert "every worker has left" in run(body, "-n", 4, "-s", 2, f"--transport={transport}").log


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            'kv.init("w", np.zeros(3 + rank)); kv.barrier()',
            ["'w'", "worker 0 gives it the shape [3]", "worker 1 gives it the shape [4]"],
        ),
        (
            'kv.init(["a", "b"], [0, 0]); kv.pushpull("ab"[rank], np.ones(()))',
            ["worker 0 waits for the key 'a' and worker 1 waits for the key 'b'"],
        ),
        (
            'kv.init(list("abc"), [0, 0, 0]); kv.pushpull(["a", "bc"[rank]], [np.ones(())] * 2)',
            ["worker 0 waits for the key 'b' and worker 1 waits for the key 'c'"],
        ),
        (
            'kv.init("w", 0) if rank else kv.barrier()',
            ["worker 0 waits for the barrier", "worker 0 to initialise the key 'w'"],
        ),
        (
            'kv.init("w", 0); kv.set_optimizer("sgd"); kv.pushpull("w", np.array([0, np.nan][rank]))',
            ["'w'", "worker 1 pushed a value that is not finite"],
        ),
        (
            'kv.init("w", 0); assert rank == 0; kv.pushpull("w", np.ones(())); time.sleep(60)',
            ["worker 1", "exited with status 1"],
        ),
        ('kv.init("w", 0); rank and os.kill(os.getpid(), 9); kv.pushpull("w", np.ones(()))', ["worker 1", "SIGKILL"]),
    ],
    ids=["shapes", "keys", "lists", "init", "nan", "crash", "kill"],
)
def test_what_cannot_go_on_is_an_error_that_names_both_sides(run, body, words):
    job = run(body, "-n", 2, "-s", 2, expect=1)
    assert all(word in job.last_line for word in words), job.last_line


def test_a_slow_worker_is_no_deadlock_and_a_wait_frees_the_gil_and_heeds_signals(run):
    body = """
        import signal, threading
        kv.init("w", 0)
        if rank == 0:
            time.sleep(3)
            assert kv.pushpull("w", np.ones(())) == 2
        else:
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                kv.pushpull("w", np.ones(()))
            except KeyboardInterrupt:
                print("interrupted; later", kv.pull("w"))
    """
    assert "interrupted; later 2.0" in run(body, "-n", 2).log


def test_async_applies_each_push_and_bounds_the_lead(run):
    body = """
        kv.init("w", np.zeros(2))
        kv.set_optimizer("sgd", lr=1)
        leads = []
        for step in range(20):
            time.sleep(0.02 * rank)
            counts = -kv.pushpull("w", np.eye(2)[rank].copy())
            assert counts[rank] == step + 1
            leads.append(counts[rank] - counts[1 - rank])
        assert rank == 1 or max(leads) == 3, leads
        kv.barrier()
        assert_array_equal(kv.pull("w"), -20)
    """
    job = run(body, "-n", 2, "-s", 1, "--max_staleness=3", "--env", "STORE=dist_async")
    assert "led the slowest by 3 updates at most, of 3 allowed" in job.log


def test_a_forked_child_gets_an_error_and_leaves_the_parent_its_store(run):
    body = """
        import pytest
        kv.init("w", np.ones(3))
        if (child := os.fork()) == 0:
            with pytest.raises(lockstep.UsageError, match="fork"):
                kv.pull("w")
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert kv.pull("w").sum() == 3
    """
    run(body, "-n", 1)


def test_compression(run):
    body = """
        values = np.linspace(-1e6, 1e6, 1001, dtype=np.float32)
        kv.init("w", values)
        for name, tolerance in (("fp16", 2**-11), ("bf16", 2**-8)):
            kv.set_gradient_compression(name)
            pulled = kv.pushpull("w", values.copy())
            assert_allclose(pulled, values, rtol=tolerance)
            assert (pulled != values).any()
        kv.init("small", np.zeros(3))
        kv.set_gradient_compression({"type": "2bit", "threshold": 0.5})
        sent = [kv.pushpull("small", np.array([0.2, -0.7, 0.0])).tolist() for _ in range(3)]
        assert sent == [[0, -0.5, 0], [0, -0.5, 0], [0.5, -0.5, 0]], sent
    """
    run(body, "-n", 1)


def test_every_wrong_argument_is_a_usage_error_that_changes_nothing(run):
    body = """
        import pytest, torch
        one, two = np.ones(4), [np.ones(4), np.ones(4)]
        kv.init(["a", "b"], [np.zeros(4), np.zeros(4)])
        kv.init_rows("t", (9, 2))
        kv.init_rows("u", (5, 2))
        rows = np.ones((3, 2))
        repeated = np.lib.stride_tricks.as_strided(np.zeros(1), (4,), (0,))
        odd_tensors = [torch.ones(4, device="meta"), torch.ones(4).to_sparse(), torch.ones(2, 2).to_sparse_csr()]
        outs = [np.zeros(5), [0] * 4, torch.zeros(1).expand(4), repeated, np.zeros(4, "M8[s]"), *odd_tensors]
        values = [[[1], [1, 2]], [torch.ones((), requires_grad=True)] * 4, torch.ones(4) * 1j, *odd_tensors]
        cases = [("entry 1|shape", kv.broadcast, ["c", "d"], two, [np.zeros(4), out]) for out in outs]
        cases += [("entry 1|shape", kv.pushpull, ["a", "b"], two, [np.zeros(4), out]) for out in outs]
        cases += [("entry 1", kv.push, ["a", "b"], [one, value]) for value in values]
        cases += [("key", kv.init, ["c", name], two) for name in ("", "x" * 1001, "\\0", "\\ud800", 1.5, "t")]
        cases += [
            ("as many arrays", kv.broadcast, ["c", "d"], two, [one]),
            ("priority must be an integer", kv.broadcast, ["c", "d"], two, None, 0.5),
            ("priority must be an integer", kv.push, ["a", "b"], two, [1, 2]),
            ("priority must be an integer", lambda: kv.push("t", rows, None, row_ids=[0, 1, 2])),
            ("none with the id 7", lambda: kv.push(["t", "u"], [rows, rows], row_ids=[0, 1, 7])),
            ("is no table", lambda: kv.push(["t", "a"], [rows, rows], row_ids=[0, 1, 2])),
            ("have the shape .3, 2., not .2, 3.", lambda: kv.push("t", rows.T, row_ids=[0, 1, 2])),
            ("one table at a time", lambda: kv.row_sparse_pull(["t", "u"], row_ids=[0])),
            ("one table at a time", lambda: kv.row_sparse_pull(["t", "u"], [rows, rows], row_ids=[0, 1, 2])),
            ("makes no array", lambda: kv.row_sparse_pull("t", row_ids=[[0], [1, 2]])),
            ("lr must be a number", kv.set_learning_rate, "x"),
            ("lr must be a number", kv.set_learning_rate, torch.ones(2)),
            ("momentum must be a number", lambda: kv.set_optimizer("sgd", momentum=None)),
            ("betas must be a pair", lambda: kv.set_optimizer("adam", betas=0.9)),
            ("without NUL", kv.set_optimizer, "sgd\\0x"),
            ("compression must be a string", kv.set_gradient_compression, None),
            ("threshold must be a number", kv.set_gradient_compression, {"type": "2bit", "threshold": "x"}),
            ("shape must be a pair", kv.init_rows, "c", 4),
            ("size must be an integer", kv.init_rows, "c", (4, 2.0)),
            ("std must be a number", kv.init_rows, "c", (4, 2), "x"),
            ("seed must be an integer", kv.init_rows, "c", (4, 2), 1, 0.5),
            ("path must be", kv.save, "saved\\0.safetensors"),
            ("path must be", kv.load, None),
            ("path must be", kv.save, "\\ud800"),
            ("nesterov must be a single value", lambda: kv.set_optimizer("sgd", nesterov=one)),
            ("name must be a string", lockstep.create, 1),
        ]
        for words, call, *arguments in cases:
            with pytest.raises(lockstep.UsageError, match=words):
                call(*arguments)
        assert not np.any(kv.pull(["a", "b"])) and not kv.row_sparse_pull("t", row_ids=range(9)).any()
        kv.push("t", np.ones((2, 6)), row_ids=[[0, 1, 2], [3, 4, 5]])  # It only looks transposed.
        kv.init([1, 2], [np.ones(1), np.zeros(1)])
        keys = [1, 2]
        assert kv.pull(keys) == [1, 0]
        keys.reverse()
        assert kv.pull(keys) == [0, 1]
        with pytest.raises(lockstep.UsageError, match="not 2.0"):
            kv.pull([2.0, 1], [np.ones(1), np.ones(1)])
        with torch.inference_mode():
            out = torch.zeros(4, dtype=torch.float64)
        kv.broadcast(["c", "d"], [one, torch.tensor([1j] * 4).conj().imag], [np.zeros(4), out], priority=2**40)
        assert out.tolist() == [-1] * 4
        print("checked")
    """
    assert run(body, "-n", 2).log.count("checked") == 2


@needs_python_package
@pytest.mark.parametrize("imports", ["import torch, lockstep", "import lockstep; lockstep.create(); import torch"])
def test_alone_with_mistakes_as_exceptions(imports, tmp_path):
    body = """
        import os, numpy as np, pytest
        kv = lockstep.create("local")
        assert (kv.rank, kv.num_workers, kv.type) == (0, 1, "local")
        kv.init("w", torch.ones(2, 3))
        kv.init_rows("t", (4, 2))
        kv.set_optimizer("sgd", learning_rate=0.5)
        out = torch.empty(3, 2, dtype=torch.float64).T
        assert kv.pushpull("w", torch.ones(2, 3), out=out).tolist() == [[0.5] * 3] * 2
        kv.init("row", np.zeros((1, 3)))
        row, _ = np.broadcast_arrays(np.ones(3, np.float32), np.ones((1, 3)))
        assert kv.pushpull("row", row, out=np.empty((1, 3))).tolist() == [[-0.5] * 3]
        kv.barrier()
        for call, words in [
            (lambda: kv.push("v", out), "'v' has not been initialised"),
            (lambda: kv.push("w", out.T), "shape"),
            (lambda: kv.init("w", out), "initialised already"),
            (lambda: kv.pull("w", out=[0]), "out must be"),
            (lambda: kv.pull("t"), "needs row ids"),
            (lambda: kv.row_sparse_pull("t", row_ids=[4]), "none with the id 4"),
            (lambda: kv.row_sparse_pull("t", row_ids=[0.5]), "integers"),
            (lambda: kv.push("t", np.ones(3), row_ids=[1]), "have 2 values"),
            (lambda: kv.set_optimizer("lamb"), "not 'lamb'"),
            (lambda: kv.set_optimizer("sgd", rate=1), "no setting 'rate'"),
            (lambda: kv.set_learning_rate(float("nan")), "finite"),
            (lambda: kv.load("missing"), "missing"),
            (lambda: lockstep.create("dist_synk"), "did you mean"),
            (lambda: lockstep.create("dist_sync"), "not started by `lockstep launch`"),
        ]:
            with pytest.raises(lockstep.Error, match=words):
                call()
        if (child := os.fork()) == 0:
            os._exit(int(kv.pull("w").sum()) + 4)  # It has a copy of a local store.
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert kv.pull("w").sum() == 3
    """
    command = [sys.executable, "-c", imports + textwrap.dedent(body)]
    subprocess.run(command, env={"PYTHONPATH": str(TREE / "lib" / "python")}, cwd=tmp_path, check=True, timeout=120)


@pytest.mark.parametrize("flags", [[], ["--copy"], ["--transport=tcp"], ["--gc_type=fp16"]], ids=str)
def test_the_benchmark_checks_its_result_and_prints_one_line(flags):
    line = json.loads(lockstep("bench", "pushpull", "-n", 3, "-s", 2, "--megabytes=21", "--rounds=3", *flags))
    assert line["milliseconds"] > 0
    assert (line["workers"], line["servers"]) == (3, 2)
