"""Uneven shards end like any other job."""

import numpy as np
import pytest
import torch
from models import LeNet
from support import oracle
from torch.nn import functional as F

# With one-hot samples, no bias and a rate of 1, a weight is 0 until its sample is used.
COUNTER = """
input { name: "data" }
layer { name: "fc" dense { units: 1 bias: false } }
loss { type: l1 }
"""


def save_shards(folder, sizes, width=None):
    (folder / "counter.model").write_text(COUNTER)
    rows = np.eye(sum(sizes), dtype=np.float32) if width is None else np.ones((sum(sizes), width), np.float32)
    for rank, part in enumerate(np.split(rows, np.cumsum(sizes)[:-1])):
        np.savez(folder / f"shard{rank}.npz", data=part, label=np.full(len(part), 1000.0))
    return ["-n", len(sizes), "-s", 2, "--model=counter.model", "--data_train=shard{rank}.npz"]


@pytest.mark.parametrize(
    ("uneven", "steps", "batches"), [("balance", 1172, 4688), ("drop", 1171, 4684), ("wrap", 1173, 4692)]
)
def test_shards_of_1171_1172_1172_and_1173_batches(launch, tmp_path, uneven, steps, batches):
    flags = save_shards(tmp_path, [2 * 1171, 2 * 1172, 2 * 1172, 2 * 1173], width=3)
    job = launch(*flags, "--batch_size=2", "--num_epochs=3", f"--uneven={uneven}", "--disp_batches=1000")
    assert [(line["steps"], line["samples"]) for line in job.metrics] == [(steps, 2 * batches)] * 3
    assert all(node["state"] == "exited" for node in job.status()["nodes"][1:])


@pytest.mark.parametrize(
    ("uneven", "steps", "used", "dropped", "repeated"),
    [("balance", 6, 137, 0, 0), ("drop", 5, 77, 60, 0), ("wrap", 13, 137, 0, 67)],
)
def test_shards_of_100_37_and_0_samples(launch, tmp_path, uneven, steps, used, dropped, repeated):
    flags = [
        *save_shards(tmp_path, [100, 37, 0]),
        "--batch_size=8",
        "--lr=1",
        "--data_val=shard{rank}.npz",
        f"--uneven={uneven}",
    ]
    job = launch(*flags, "--num_epochs=1")
    for rank, size in enumerate([100, 37, 0]):
        assert f"Shard {rank}: {size} samples" in job.log
    assert (
        f"a budget of {steps} steps; each epoch has {used} samples used, {dropped} dropped, {repeated} repeated"
        in job.log
    )
    assert [(line["steps"], line["samples"], line["val_samples"]) for line in job.metrics] == [
        (steps, used + repeated, 137)
    ]
    moved = job.weights["fc.weight"] - launch(*flags, "--num_epochs=0").weights["fc.weight"]
    assert np.count_nonzero(moved) == used
    assert moved.sum() == pytest.approx(steps)  # Each step moves the weights by the mean of its samples.


def test_equal_shards_give_pytorchs_weights(launch, tmp_path):
    model = LeNet()
    shards = [oracle.save_images(tmp_path / f"{rank}.npz", 24, seed=rank) for rank in range(2)]
    start = oracle.save_start(model, tmp_path / "start.safetensors")
    job = launch(
        "-n",
        2,
        start,
        "--data_train={rank}.npz",
        "--batch_size=8",
        "--slices=5",
        "--shuffle=0",
        "--lr=0.1",
        "--num_epochs=1",
    )
    data, label = (
        np.concatenate([shard[name][i : i + 8] for i in (0, 8, 16) for shard in shards]) for name in ("data", "label")
    )
    oracle.train(model, torch.optim.SGD(model.parameters(), 0.1), F.cross_entropy, [data], label, 16)
    oracle.assert_same_weights(job.weights, model)


def test_the_first_shard_may_be_empty_and_shapeless(launch, tmp_path):
    np.savez(tmp_path / "0.npz", data=np.array([]), label=np.array([]))
    oracle.save_images(tmp_path / "1.npz", 9)
    job = launch("-n", 2, "--data_train={rank}.npz", "--data_val=1.npz", "--num_epochs=1")
    assert (job.metrics[0]["samples"], job.metrics[0]["val_samples"]) == (9, 9)


def test_mistakes(launch, tmp_path):
    assert "holds no samples" in launch.refused(*save_shards(tmp_path, [0, 0], width=3))
    flags = save_shards(tmp_path, [4, 4], width=3)
    assert "--slices must be at least 2" in launch.refused(*flags, "--slices=1")
    assert "cannot read shard2.npz" in launch.refused(*flags, "-n", 3)
    np.savez(tmp_path / "shard1.npz", data=np.ones((4, 5)), label=np.ones(4))
    assert "the shards differ" in launch.refused(*flags)
