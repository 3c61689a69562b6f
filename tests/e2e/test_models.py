"""The built-in models, and a user's own, against PyTorch."""

import json

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from models import LOSSES, MODELS, ConvLstm, Lstm
from safetensors.torch import load_file
from support import oracle
from support.jobs import ROOT, TREE, lockstep, not_under_sanitizers
from torch import nn
from torch.nn import functional as F


def train_both(launch, model, name, arrays, loss, batch, flags, optimizer, epochs=2):
    """Two workers against one process, from the same weights. `arrays` ends with the label."""
    np.savez(launch.folder / "train.npz", **{key: np.asarray(value) for key, value in arrays.items()})
    start = oracle.save_start(model, launch.folder / "start.safetensors")
    data = ["--data_train=train.npz", "--data_val=train.npz", "--shuffle=false", f"--global_batch_size={batch}"]
    job = launch("-n", 2, f"--model={name}", start, *data, f"--num_epochs={epochs}", *flags)
    *inputs, labels = arrays.values()
    losses = oracle.train(model, optimizer(model.parameters()), loss, inputs, labels, batch, epochs, slices=2)
    assert [line["train_loss"] for line in job.metrics] == pytest.approx(losses, rel=1e-4)
    for key, value in model.state_dict().items():
        if key.endswith("num_batches_tracked"):
            value.fill_(sum(line["steps"] for line in job.metrics))
    oracle.assert_same_weights(job.weights, model)
    with torch.no_grad():
        outputs = model.eval()(*map(oracle.as_double, inputs))
    assert job.metrics[-1]["val_loss"] == pytest.approx(loss(outputs, oracle.as_double(labels)).item(), rel=1e-4)
    return job, outputs


def test_lstm_with_given_states_and_adam(launch):
    arrays = {
        "data": torch.randn(23, 7, 1),
        "h0": torch.randn(23, 3, 40),
        "c0": torch.randn(23, 3, 40),
        "label": torch.randn(23, 7, 1),
    }
    job, outputs = train_both(launch, Lstm(), "lstm", arrays, F.mse_loss, 5, ["--optimizer=adam"], torch.optim.Adam)
    error = outputs - arrays["label"]
    expected = [error.abs().mean().item(), error.square().mean().item(), error.square().mean().sqrt().item()]
    assert [job.metrics[-1][name] for name in ("val_mae", "val_mse", "val_rmse")] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(1, 3, 14, 14), (3, 1, 3, 14, 14)], ids=["one step", "a sequence"])
def test_convlstm(launch, shape):
    arrays = {"data": torch.rand(7, *shape), "label": torch.rand(7, 1)}
    flags = ["--dropout=0", "--lr=0.001", "--mom=0.9"]
    train_both(launch, ConvLstm(0), "convlstm", arrays, F.l1_loss, 4, flags, lambda p: torch.optim.SGD(p, 0.001, 0.9))


def test_resnet18_with_its_running_statistics(launch):
    arrays = {"data": torch.randn(22, 3, 64, 48), "label": torch.randint(5, (22,))}
    flags = ["--num_classes=5", "--lr=0.0001", "--mom=0.9", "--wd=0.01"]
    train_both(
        launch,
        MODELS["resnet18"](5),
        "resnet18",
        arrays,
        LOSSES["resnet18"],
        13,
        flags,
        lambda p: torch.optim.SGD(p, 0.0001, 0.9, weight_decay=0.01),
    )


OWN_MODEL = """
input { name: "data" }
input { name: "user" }
layer { name: "words" embedding { rows: 11 width: 6 dense: true } }
layer { name: "start" input: "user" embedding { rows: 4 width: 20 dense: true } }
layer { name: "gru" input: "words" gru { hidden: 5 layers: 2 bidirectional: true h0: "start" } }
layer { name: "norm" layer_norm {} }
layer { name: "lstm" lstm { hidden: 4 bidirectional: true h0: "learned" } }
layer { name: "conv" input: "lstm.sequence" conv { channels: 6 kernel: 3 dilation: 2 padding: 1 groups: 3 } }
layer { average_pool { kernel: 3 stride: 2 padding: 1 } }
layer { sigmoid {} }
layer { name: "pooled" global_max_pool {} }
layer { name: "cells" input: "lstm.c" flatten {} }
layer { name: "states" input: "gru.h" flatten {} }
layer { input: ["pooled", "lstm.last", "cells", "states"] concat {} }
layer { name: "fc" dense { units: 3 } }
loss { type: binary_cross_entropy }
metric { type: accuracy }
"""


class OwnModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.start, self.norm = nn.Embedding(11, 6), nn.Embedding(4, 20), nn.LayerNorm(10)
        self.gru = nn.GRU(6, 5, 2, batch_first=True, bidirectional=True)
        self.lstm = nn.LSTM(10, 4, batch_first=True, bidirectional=True)
        self.lstm.h0 = nn.Parameter(torch.randn(2, 4))
        self.conv, self.fc = nn.Conv1d(9, 6, 3, dilation=2, padding=1, groups=3), nn.Linear(42, 3)

    def forward(self, words, user):
        sequence, states = self.gru(self.words(words), self.start(user).view(-1, 4, 5).transpose(0, 1))
        h0 = self.lstm.h0[:, None].expand(2, len(user), 4)
        sequence, (_, cells) = self.lstm(self.norm(sequence), (h0, torch.zeros_like(h0)))
        pooled = F.avg_pool1d(self.conv(sequence), 3, 2, 1).sigmoid().amax(2)
        return self.fc(
            torch.cat([pooled, sequence[:, -1], *(s.transpose(0, 1).flatten(1) for s in (cells, states))], 1)
        )


def test_a_users_own_model_file(launch):
    (launch.folder / "own.model").write_bytes(OWN_MODEL.replace("\n", "\r\n").encode("utf-8-sig"))
    arrays = {
        "data": torch.randint(11, (15, 9)),
        "user": torch.randint(4, (15,)),
        "label": torch.randint(2, (15, 3)).float(),
    }
    job, logits = train_both(
        launch,
        OwnModel(),
        "own.model",
        arrays,
        F.binary_cross_entropy_with_logits,
        6,
        ["--lr=0.5"],
        lambda p: torch.optim.SGD(p, 0.5),
    )
    assert job.metrics[-1]["val_accuracy"] == pytest.approx(((logits > 0) == arrays["label"]).double().mean().item())
    np.savez(launch.folder / "bad.npz", data=np.full((2, 9), 11), user=[0, 0], label=np.zeros((2, 3)))
    assert "sample 0 has the data 11, but the model has 11 rows in words" in launch.refused(
        "--model=own.model", "--data_train=bad.npz"
    )


AUGMENTED = [
    "--random_crop=1",
    "--random_mirror=1",
    "--max_random_rotate_angle=10",
    "--max_random_h=20",
    "--min_random_scale=0.8",
    "--data_nthreads=3",
]


@pytest.mark.parametrize("name", ["lstm", "random states", "convlstm", "resnet18"])
def test_the_bits_hold_across_worker_counts_with_shuffling_dropout_and_augmentation(launch, name):
    random = np.random.default_rng(0)
    flags = [f"--model={name}"]
    arrays = {
        "data": random.normal(size=(11, 6, 1)),
        "label": random.normal(size=(11, 6, 1)),
        "h0": random.normal(size=(11, 3, 40)),
    }
    if name == "random states":
        (launch.folder / name).write_text(
            (TREE / "share/lockstep/models/lstm.model").read_text().replace('c0: "c0"', 'c0: "random"')
        )
    elif name == "convlstm":
        arrays = {"data": random.normal(size=(11, 2, 1, 3, 6, 6)), "label": random.normal(size=11)}
    elif name == "resnet18":
        arrays = {
            "data": random.integers(256, size=(11, 3, 40, 40), dtype=np.uint8),
            "label": random.integers(4, size=11),
        }
        flags += ["--num_classes=4", "--image_shape=3,33,33", *AUGMENTED]
    np.savez(launch.folder / "train.npz", **arrays)
    flags += [
        "--data_train=train.npz",
        "--global_batch_size=5",
        "--slices=3",
        "--threads=1",
        "--num_epochs=2",
        "--optimizer=adam",
    ]
    alone = launch("-n", 1, *flags).bits
    assert launch("-n", 2, "-s", 3, *flags).bits == alone
    assert launch("-n", 3, "-s", 1, "--transport=tcp", *flags).bits == alone
    if name == "convlstm":
        assert launch("-n", 1, *flags, "--dropout=0").bits != alone


@pytest.mark.parametrize("name", MODELS)
def test_describe_counts_what_pytorch_counts(name):
    text = lockstep("describe", f"--model={name}")
    assert f"{name}: {sum(p.numel() for p in MODELS[name]().parameters())} parameters" in text
    assert lockstep("describe", TREE / f"share/lockstep/models/{name}.model") == text
    if name == "lenet":
        assert "conv2 conv [16, 14, 14] 880 338688" in " ".join(text.split())


def test_eval_and_predict_use_a_trained_model(small_job, tmp_path):
    flags, job = small_job
    weights, val = f"--init_from={job.out}/model.safetensors", flags[1].partition("=")[2]
    figures = json.loads(
        lockstep("eval", "--model=lenet", weights, f"--data_val={val}", "--batch_size=10", "--top_k=10")
    )
    expected = {name: value for name, value in job.metrics[-1].items() if name.startswith("val_")}
    assert figures == pytest.approx(expected | {"val_top_k_accuracy_10": 1})

    np.save(tmp_path / "unlabelled.npy", np.load(val)["data"])
    lockstep("predict", weights, "--data=unlabelled.npy", "--out=logits.npy", "--batch_size=10", cwd=tmp_path)
    model = MODELS["lenet"]()
    model.load_state_dict(load_file(job.out / "model.safetensors"))
    np.testing.assert_allclose(
        np.load(tmp_path / "logits.npy"), model(torch.as_tensor(np.load(val)["data"])).detach(), atol=1e-5
    )
    assert "would overwrite" in lockstep(
        "predict", weights, "--data=unlabelled.npy", "--out=./unlabelled.npy", cwd=tmp_path, expect=2
    )
    assert "--init_from" in lockstep("eval", f"--data_val={val}", expect=2)


@not_under_sanitizers
def test_timms_resnet50_loads_unchanged_and_can_take_a_new_head(launch, tmp_path):
    try:
        weights = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download the model from Hugging Face: {error}")
    images = oracle.save_images(tmp_path / "images.npz", 3, shape=(3, 224, 224), classes=7)["data"]
    lockstep(
        "predict", "--model=resnet50", f"--init_from={weights}", "--data=images.npz", "--out=logits.npy", cwd=tmp_path
    )
    model = MODELS["resnet50"]().eval()
    model.load_state_dict(load_file(weights))
    np.testing.assert_allclose(
        np.load(tmp_path / "logits.npy"), model(torch.as_tensor(images)).detach(), atol=1e-4, rtol=0
    )

    job = launch(
        "--model=resnet50", f"--init_from={weights}", "--data_train=images.npz", "--num_classes=7", "--num_epochs=0"
    )
    assert "Left out fc.weight, a head of another size" in job.log
    assert job.weights["fc.weight"].shape == (7, 2048)
    assert np.array_equal(job.weights["layer4.2.conv3.weight"], model.layer4[2].conv3.weight.detach())


@not_under_sanitizers
@pytest.mark.parametrize(
    ("name", "metric", "below"),
    [
        ("convlstm", "train_mae", 0.15),
        ("lstm", "val_rmse", 0.3),
        ("peephole", "val_rmse", 0.3),
        ("unet", "val_loss", 0.1),
        ("given_states", "train_mae", 0.1),
        ("state_by_id", "train_mae", 0.1),
    ],
)
def test_the_examples_learn(launch, name, metric, below):
    job = launch.spawn([ROOT / "examples" / "run", name, "--out=out"], launch.folder / "out").finish()
    assert job.metrics[-1][metric] < below


@not_under_sanitizers
def test_the_resnet50_example_runs_with_mxnets_flags(launch):
    job = launch.spawn([ROOT / "examples" / "run", "resnet50", "--out=out"], launch.folder / "out").finish()
    assert "Model resnet50_v2" in job.log
    assert "Epoch[0] Validation-top_k_accuracy_5=" in job.log
    assert (job.metrics[0]["samples"], job.metrics[0]["val_samples"]) == (64, 32)
