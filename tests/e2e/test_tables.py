"""Row-sparse tables in the native worker."""

import json

import numpy as np
import pytest
import torch
from support.jobs import lockstep, not_under_sanitizers
from torch import nn

MODEL = """
input {{ name: "data" }}
input {{ name: "user" }}
layer {{ name: "h0" input: "user" embedding {{ rows: {rows} width: 64 }} }}
layer {{ name: "lstm" input: "data" lstm {{ hidden: 64 h0: "h0" }} }}
layer {{ name: "fc" input: "lstm.sequence" dense {{ units: 1 }} }}
loss {{ type: mse }}
"""


def table_job(folder, rows, samples):
    random = np.random.default_rng(0)
    users = random.choice(random.integers(rows, size=samples // 3), samples)
    arrays = {"data": random.random((samples, 3, 1), np.float32), "user": users}
    arrays["label"] = np.repeat(users % 5, 3).reshape(-1, 3, 1).astype(np.float32)
    np.savez(folder / "train.npz", **arrays)
    (folder / "table.model").write_text(MODEL.format(rows=rows))
    return ["--model=table.model", "--data_train=train.npz", "--global_batch_size=20", "--threads=1"], arrays


@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam"])
def test_only_the_rows_of_a_step_are_updated_as_pytorch_would(launch, tmp_path, name):
    flags, arrays = table_job(tmp_path, 5000, 90)
    flags += [f"--optimizer={name}", "--lr=0.01", "--shuffle=false", "--slices=3", "--data_val=train.npz"]
    flags += [] if name == "sgd" else ["--epsilon=1e-20"]
    start = launch(*flags, "--num_epochs=0").weights
    job = launch("-n", 2, "-s", 3, *flags, "--num_epochs=2")
    assert job.bits == launch("-n", 1, "-s", 1, *flags, "--num_epochs=2").bits

    model = nn.ModuleDict(
        {"h0": nn.Embedding(5000, 64, sparse=True), "lstm": nn.LSTM(1, 64, batch_first=True), "fc": nn.Linear(64, 1)}
    )
    model.load_state_dict({key: torch.from_numpy(value) for key, value in start.items()})
    kinds = {"sgd": ["SGD", "SGD"], "adagrad": ["Adagrad", "Adagrad"], "adam": ["SparseAdam", "Adam"]}[name]
    groups = [list(model.parameters())[:1], list(model.parameters())[1:]]
    settings = {"lr": 0.01} | ({} if name == "sgd" else {"eps": 1e-20})
    optimizers = [getattr(torch.optim, kind)(group, **settings) for kind, group in zip(kinds, groups, strict=True)]
    data, users, labels = map(torch.from_numpy, arrays.values())
    for rows in 2 * torch.arange(90).split(20):
        model.zero_grad()
        h0 = model["h0"](users[rows])[None]
        nn.functional.mse_loss(
            model["fc"](model["lstm"](data[rows], (h0, 0 * h0.detach()))[0]), labels[rows]
        ).backward()
        for optimizer in optimizers:
            optimizer.step()
    np.testing.assert_allclose(job.weights["h0.weight"], model["h0"].weight.detach(), rtol=1e-3, atol=1e-4)
    assert (job.weights["h0.weight"] != start["h0.weight"]).any(1).sum() == len(set(arrays["user"]))
    evaluated = lockstep(
        "eval", "--model=table.model", f"--init_from={job.out}/model.safetensors", "--data_val=train.npz", cwd=tmp_path
    )
    assert json.loads(evaluated)["val_loss"] == pytest.approx(job.metrics[-1]["val_loss"], rel=1e-5)


def test_losses_change_no_bit_of_a_table(launch, tmp_path):
    flags, _ = table_job(tmp_path, 5000, 900)
    flags += ["--mom=0.9", "--wd=0.01", "--clip_norm=1", "--slices=3", "--num_epochs=100"]
    job = launch.start("-n", 3, "-s", 2, *flags, "--checkpoint_steps=100").wait_for("Checkpoint of step")
    for count, name in enumerate(("worker 2", "server 1"), 1):
        job.process_of(name).kill()
        job.wait_for("after a pause", count)
    assert job.finish().bits == launch("-n", 1, "-s", 1, *flags).bits


@not_under_sanitizers
def test_ten_million_rows_leave_the_worker_small(launch, tmp_path):
    flags, _ = table_job(tmp_path, 10_000_000, 3000)
    job = launch("-n", 1, "-s", 2, *flags, "--num_epochs=3", "--lr=0.05")
    assert job.metrics[-1]["train_loss"] < job.metrics[0]["train_loss"]
    assert job.node("worker 0")["peak_memory_bytes"] < 300e6
    assert job.node("scheduler")["peak_memory_bytes"] < 300e6
    assert (job.out / "model.safetensors").stat().st_size > 10_000_000 * 64 * 4
