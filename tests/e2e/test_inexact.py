"""dist_async and compression in the native worker."""

import re
from pathlib import Path

import pytest
from support.jobs import ENDLESS, Launcher, not_under_sanitizers, wait_until
from support.system import require_packages

FASHION = Path("/usr/share/datasets/fashion-mnist")
FLAGS = [f"--data_train={FASHION}/train-images-idx3-ubyte.gz", f"--data_val={FASHION}/t10k-images-idx3-ubyte.gz"]
FLAGS += ["-n", 2, "-s", 1, "--threads=1", "--transport=tcp", "--global_batch_size=128", "--num_epochs=4"]
FLAGS += ["--lr=0.06", "--mom=0.5", "--lr_schedule=cosine"]


@pytest.fixture(scope="module")
def synchronous(tmp_path_factory):
    require_packages("dataset-fashion-mnist")
    return Launcher(tmp_path_factory.mktemp("sync"))(*FLAGS)


@not_under_sanitizers
@pytest.mark.parametrize(
    ("flag", "share"),
    [("--kv_store=dist_async", 1), ("--gc_type=fp16", 1 / 2), ("--gc_type=bf16", 1 / 2), ("--gc_type=2bit", 1 / 16)],
)
def test_fashion_mnist_is_learned_about_as_well(launch, synchronous, flag, share):
    job = launch(*FLAGS, flag)
    assert job.metrics[-1]["val_accuracy"] > synchronous.metrics[-1]["val_accuracy"] - 0.02
    pushed = job.node("worker 0")["pushed_bytes"]
    assert pushed == pytest.approx(share * synchronous.node("worker 0")["pushed_bytes"], rel=0.03)
    print(flag, "reaches", job.metrics[-1]["val_accuracy"], "and pushes", pushed, "bytes a worker")


def test_a_worker_runs_ahead_of_a_frozen_one_by_the_staleness_and_no_further(launch):
    job = launch.start("-n", 2, "-s", 2, *ENDLESS, "--kv_store=dist_async", "--max_staleness=3").training()
    sleeper = job.process_of("worker 1")
    sleeper.suspend()
    wait_until(lambda: job.node("worker 1")["silent_seconds"] > 1.5, "the job to stand still")
    assert job.node("worker 0")["step"] - min(job.node(f"server {rank}")["step"] for rank in (0, 1)) == 4
    sleeper.kill()
    job.wait_for("and 3 at most, of 3 allowed")
    assert all(int(most) <= 3 for most in re.findall(r"and (\d+) at most", job.log))


def test_no_staleness_is_synchronous_and_compression_is_repeatable(launch, small_job):
    flags, alone = small_job
    assert launch("-n", 3, *flags, "--kv_store=dist_async", "--max_staleness=0").bits == alone.bits
    assert launch(*flags, "--gc_type=2bit").bits == launch(*flags, "--gc_type=2bit", "-s", 3).bits != alone.bits
