"""--dtype=bfloat16 on the CPU, emulated where the processor lacks it."""

import json
import re

import numpy as np
import pytest
from support.jobs import LOCKSTEP, not_under_sanitizers

EMULATE = {"LOCKSTEP_BFLOAT16": "emulate"}
FLAGS = ["--dtype=bfloat16", "--device=cpu", "--threads=1"]

RESIDUAL = """
input { name: "data" }
layer { name: "first" conv { channels: 8 kernel: 3 padding: 1 bias: false } }
layer { name: "norm" batch_norm {} }
layer { name: "skip" relu {} }
layer { name: "second" conv { channels: 8 kernel: 3 padding: 1 bias: false } }
layer { name: "branch" batch_norm {} }
layer { input: ["branch", "skip"] add {} }
layer { relu {} }
layer { max_pool { kernel: 2 } }
layer { reshape { shape: [8, 16] } }
layer { name: "rnn" lstm { hidden: 40 } }
layer { name: "wide" input: "rnn.last" dense { units: 300 } }
layer { name: "fc" dense { units: 1 } }
loss { type: mse }
"""


@pytest.fixture
def residual(launch):
    data = np.random.default_rng(0).normal(size=(96, 2, 8, 8)).astype(np.float32)
    np.savez(launch.folder / "t.npz", data=data, label=data[:, 0, 0, :1])
    (launch.folder / "net.model").write_text(RESIDUAL)
    data = ["--model=net.model", "--data_train=t.npz", "--data_val=t.npz"]
    return [*data, "--global_batch_size=12", "--slices=3", "--lr=0.02", "--mom=0.5", *FLAGS]


def test_the_bits_are_the_same_for_any_nodes_and_transport_and_after_kills(launch, residual):
    flags = [*residual, "--num_epochs=40", "--checkpoint_steps=16"]
    alone = launch("-n", 1, *flags, env=EMULATE)
    assert re.search("Flags that reproduce these weights: .*--dtype=bfloat16", alone.log)
    assert alone.metrics[-1]["train_loss"] < alone.metrics[0]["train_loss"] / 2
    job = launch.start("-n", 3, "-s", 2, "--transport=tcp", *flags, env=EMULATE).reach(20)
    held = job.process_of("worker 0")
    held.suspend()  # So that the job is still there.
    for node in ("worker 1", "server 0"):
        job.process_of(node).kill()
    held.resume()
    assert job.finish().log.count(" was lost ") >= 2
    assert job.bits == alone.bits
    assert job.figures == alone.figures


def test_weights_stay_float32_and_a_pull_has_half_the_bytes(launch, residual):
    flags = ["-n", 1, "--transport=tcp", *residual, "--num_epochs=3", "--slices=1"]
    job, wide = launch(*flags, env=EMULATE), launch(*flags, "--dtype=float32")
    weights = job.weights["second.weight"]
    assert weights.dtype == np.float32
    assert np.mean(weights.view(np.uint32) & 0xFFFF != 0) > 0.99
    assert 0 < np.abs(weights - wide.weights["second.weight"]).max() < 0.01

    def pulled(run):
        worker = run.node("worker 0")
        return int(worker["tcp_bytes"]) - int(worker["pushed_bytes"])

    assert 0.45 < pulled(job) / pulled(wide) < 0.6
    evaluation = launch.spawn([LOCKSTEP, "eval", job.out, "--data_val=t.npz", *FLAGS], env=EMULATE)
    figures = json.loads(evaluation.finish().last_line)
    assert figures["val_loss"] == pytest.approx(job.metrics[-1]["val_loss"], rel=1e-3)
    assert "with bfloat16" in launch.resume(job, "--device=cpu", "--num_epochs=4", env=EMULATE).finish().log


@not_under_sanitizers
def test_lenet_ends_within_a_hundredth_of_float32s_accuracy(launch):
    flags = [*FLAGS, "--num_epochs=8", "--lr=0.05", "--mom=0.8", "--lr_schedule=cosine"]
    narrow, wide = launch(*flags, env=EMULATE), launch(*flags, "--dtype=float32")
    assert wide.metrics[-1]["val_accuracy"] > 0.8
    assert narrow.metrics[-1]["val_accuracy"] == pytest.approx(wide.metrics[-1]["val_accuracy"], abs=0.01)
    assert narrow.bits != wide.bits


def test_a_processor_without_it_is_refused_unless_emulation_is_asked_for(launch):
    old = {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert "needs a processor with AVX-512 BF16 or AMX" in launch(*FLAGS, env=old, expect=2).last_line
    job = launch(*FLAGS, "--num_epochs=0", env=old | EMULATE)
    assert "warning: this processor only emulates bfloat16" in job.log
    selftest = launch.spawn([LOCKSTEP, "selftest", *FLAGS], env=EMULATE).finish()
    assert re.match(r"\d+ passed, 0 failed on cpu .* with bfloat16", selftest.last_line)
