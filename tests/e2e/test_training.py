"""Many machines give one machine's answer."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from models import LeNet
from support import oracle
from support.jobs import ROOT, not_under_sanitizers
from support.system import require_packages
from torch.nn import functional as F


class SmoothLeNet(LeNet):
    def forward(self, x):
        for conv in (self.conv1, self.conv2, self.conv3):
            x = F.avg_pool2d(conv(x).tanh(), 2)
        return self.fc(x.flatten(1))


@pytest.fixture
def lenet(tmp_path):
    """Without ReLUs and maxima. A run has millions, and some lie too near their kink for float32 to know the side."""
    model = SmoothLeNet()
    text = (ROOT / "nn" / "models" / "lenet.model").read_text()
    (tmp_path / "smooth.model").write_text(text.replace("relu", "tanh").replace("max_pool", "average_pool"))
    arrays = oracle.save_images(tmp_path / "train.npz", 100)
    flags = [oracle.save_start(model, tmp_path / "start.safetensors"), "--data_train=train.npz", "--shuffle=false"]
    return model, arrays, [*flags, "--model=smooth.model"]


@pytest.mark.parametrize("batch", [30, 49, 256], ids=["last step of 10", "last step of 2", "one short step"])
def test_three_workers_and_two_servers_give_pytorchs_weights(launch, lenet, tmp_path, batch):
    model, arrays, flags = lenet
    val = oracle.save_images(tmp_path / "val.npz", 41, seed=1)
    flags += [
        "--data_val=val.npz",
        f"--global_batch_size={batch}",
        "--num_epochs=3",
        "--lr=0.05",
        "--mom=0.9",
        "--wd=0.01",
    ]
    job = launch("-n", 3, "-s", 2, *flags)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
    losses = oracle.train(model, optimizer, F.cross_entropy, [arrays["data"]], arrays["label"], batch, epochs=3)
    oracle.assert_same_weights(job.weights, model)
    assert [line["train_loss"] for line in job.metrics] == pytest.approx(losses, rel=1e-5)
    assert [(line["epoch"], line["steps"], line["samples"], line["val_samples"]) for line in job.metrics] == [
        (epoch, math.ceil(100 / batch), 100, 41) for epoch in range(3)
    ]
    logits, labels = model(oracle.as_double(val["data"])), torch.as_tensor(val["label"])
    assert job.metrics[-1]["val_loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-5)
    assert job.metrics[-1]["val_accuracy"] == (logits.argmax(1) == labels).sum().item() / 41


OPTIMIZERS = {
    "sgd": (["--lr=0.05"], lambda p: torch.optim.SGD(p, 0.05)),
    "nag": (
        ["--lr=0.05", "--mom=0.8", "--wd=0.01"],
        lambda p: torch.optim.SGD(p, 0.05, 0.8, weight_decay=0.01, nesterov=True),
    ),
    # Where a gradient is near 0, a smaller epsilon turns its rounding into a whole step.
    "adam": (
        ["--epsilon=1e-4", "--wd=0.01", "--beta1=0.85"],
        lambda p: torch.optim.Adam(p, 1e-3, (0.85, 0.999), 1e-4, 0.01),
    ),
    "adamw": (
        ["--epsilon=1e-4", "--wd=0.5", "--beta2=0.99"],
        lambda p: torch.optim.AdamW(p, 1e-3, (0.9, 0.99), 1e-4, 0.5),
    ),
}
CLIPS = {
    "--clip_norm=0.1": lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "--clip_gradient=0.002": lambda model: torch.nn.utils.clip_grad_value_(model.parameters(), 0.002),
}


@pytest.mark.parametrize(
    ("name", "clip"),
    [(name, None) for name in OPTIMIZERS]
    + [("sgd", "--clip_norm=0.1"), ("adamw", "--clip_norm=0.1"), ("nag", "--clip_gradient=0.002")],
)
def test_optimizers_follow_pytorch(launch, lenet, name, clip):
    model, arrays, flags = lenet
    own_flags, make = OPTIMIZERS[name]
    job = launch(
        "-n",
        2,
        "-s",
        3,
        *flags,
        f"--optimizer={name}",
        *own_flags,
        *filter(None, [clip]),
        "--batch_size=16",
        "--num_epochs=2",
    )
    before_step = (lambda _: CLIPS[clip](model)) if clip else None
    oracle.train(
        model,
        make(model.parameters()),
        F.cross_entropy,
        [arrays["data"]],
        arrays["label"],
        32,
        2,
        before_step=before_step,
    )
    oracle.assert_same_weights(job.weights, model)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (["--lr-step-epochs", "1,3", "--lr-factor", "0.5"], [0.08, 0.08, 0.04, 0.04, 0.04, 0.04, 0.02, 0.02]),
        (["--warmup_epochs=2"], [0.02, 0.04, 0.06, 0.08, 0.08, 0.08, 0.08, 0.08]),
        (
            ["--warmup_epochs=1", "--lr_schedule=cosine"],
            [0.04, 0.08] + [0.04 * (1 + math.cos(math.pi * i / 6)) for i in range(6)],
        ),
    ],
)
def test_servers_apply_the_rate_schedule(launch, lenet, schedule, rates):
    model, arrays, flags = lenet
    job = launch(*flags, *schedule, "--lr=0.08", "--global_batch_size=50", "--num_epochs=4")
    optimizer, upcoming = torch.optim.SGD(model.parameters()), iter(rates)
    oracle.train(
        model,
        optimizer,
        F.cross_entropy,
        [arrays["data"]],
        arrays["label"],
        50,
        4,
        before_step=lambda _: optimizer.param_groups[0].update(lr=next(upcoming)),
    )
    oracle.assert_same_weights(job.weights, model)
    assert [line["lr"] for line in job.metrics] == pytest.approx(rates[1::2])


def without_speed(metrics):
    return [{name: value for name, value in line.items() if name != "samples_per_second"} for line in metrics]


@pytest.mark.parametrize("servers", [1, 2, 3])
@pytest.mark.parametrize("workers", [1, 2, 3, 4])
def test_the_bits_do_not_depend_on_the_numbers_of_nodes(launch, small_job, workers, servers):
    flags, alone = small_job
    job = launch("-n", workers, "-s", servers, *flags)
    assert job.bits == alone.bits
    assert without_speed(job.metrics) == without_speed(alone.metrics)


def test_the_bits_do_depend_on_the_seed(launch, small_job):
    flags, alone = small_job
    assert launch(*flags, "--seed=1").bits != alone.bits


@pytest.mark.parametrize(
    "more", [["--clip_norm=0.1"], ["--global_batch_size=5"], ["--global_batch_size=100", "--slices=2", "--threads=2"]]
)
def test_the_bits_hold_with_clipping_with_empty_slices_and_with_threads(launch, small_job, more):
    flags = [*small_job[0], *more]
    assert launch("-n", 1, *flags).bits == launch("-n", 4, "-s", 3, "--transport=tcp", *flags).bits


@not_under_sanitizers
def test_32_workers_and_8_servers(launch, small_job):
    flags = [*small_job[0], "--slices=32", "--global_batch_size=64"]
    job = launch("-n", 32, "-s", 8, *flags)
    assert "32 workers and 8 servers" in job.log
    assert job.bits == launch("-n", 1, *flags).bits


def test_workers_without_a_slice_stand_by(launch, small_job):
    flags, alone = small_job
    job = launch("-n", 8, "-s", 1, *flags)
    assert "2 workers will stand by" in job.log
    assert job.bits == alone.bits


def test_initial_weights_are_drawn_as_in_pytorch(launch):
    weights = launch("--num_epochs=0").weights
    LeNet().load_state_dict({name: torch.as_tensor(value) for name, value in weights.items()})
    for name, fan_in in [("conv3.weight", 16 * 9), ("fc.weight", 1080)]:
        scaled = weights[name] * math.sqrt(fan_in)
        assert 0.99 < np.abs(scaled).max() <= 1
        assert scaled.std() == pytest.approx(1 / math.sqrt(3), rel=0.02)
        assert abs(scaled.mean()) < 0.02


@not_under_sanitizers
def test_lenet_learns_fashion_mnist(launch):
    require_packages("dataset-fashion-mnist")
    folder = Path("/usr/share/datasets/fashion-mnist")
    data = [f"--data_train={folder}/train-images-idx3-ubyte.gz", f"--data_val={folder}/t10k-images-idx3-ubyte.gz"]
    last = launch(*data, "--global_batch_size=128", "--lr=0.05", "--mom=0.9", "--num_epochs=5").metrics[-1]
    assert (last["samples"], last["val_samples"]) == (60000, 10000)
    assert last["val_accuracy"] >= 0.875
