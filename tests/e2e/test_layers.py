"""Convolutional and recurrent models as people build them, against PyTorch."""

import json

import numpy as np
import pytest
import torch
from models import Lstm, LstmLoop
from support import oracle
from support.jobs import ROOT, lockstep
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


def assert_trains_like(launch, model, text, arrays, loss_of, *flags, batch=6, slices=3, lr=0.1):
    """Against one process that takes each batch whole. Returns the job, whose bits other workers give too."""
    (launch.folder / "net.model").write_text(text)
    np.savez(launch.folder / "train.npz", **{key: np.asarray(value) for key, value in arrays.items()})
    flags = [*flags, oracle.save_start(model, launch.folder / "start.safetensors"), "--model=net.model", "--threads=1"]
    flags += ["--data_train=train.npz", "--data_val=train.npz", "--shuffle=false", f"--global_batch_size={batch}"]
    flags += [f"--slices={slices}", "--num_epochs=2", f"--lr={lr}", "--mom=0.9"]
    job = launch("-n", 2, *flags)
    *inputs, labels = arrays.values()
    optimizer = torch.optim.SGD(model.parameters(), lr, 0.9)
    oracle.train(model, optimizer, loss_of, inputs, labels, batch, epochs=2)
    oracle.assert_same_weights(job.weights, model)
    with torch.no_grad():
        loss = loss_of(model(*map(oracle.as_double, inputs)), oracle.as_double(labels)).item()
    assert job.metrics[-1]["val_loss"] == pytest.approx(loss, rel=1e-4)
    assert json.loads(lockstep("eval", job.out, f"--data_val={launch.folder}/train.npz"))["val_loss"] == pytest.approx(
        loss, rel=1e-4
    )
    for nodes in (["-n", 1], ["-n", 3, "-s", 2, "--transport=tcp"]):
        other = launch(*nodes, *flags)
        assert (other.bits, other.figures) == (job.bits, job.figures)
    return job


class Convs(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(4, width)

    def forward(self, x):
        return F.gelu(self.norm(self.conv(x)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2, self.middle = Convs(1, 8), Convs(8, 16), Convs(16, 32)
        self.grow, self.up2, self.up1 = nn.ConvTranspose2d(32, 16, 2, 2), Convs(32, 16), Convs(24, 8)
        self.head = nn.Conv2d(8, 3, 1)

    def forward(self, x):
        down1 = self.down1(x)
        down2 = self.down2(F.max_pool2d(down1, 2))
        up2 = self.up2(torch.cat([self.grow(self.middle(F.max_pool2d(down2, 2))), down2], 1))
        return self.head(self.up1(torch.cat([F.interpolate(up2, scale_factor=2, mode="bilinear"), down1], 1)))


def test_a_unet_with_ignored_pixels_and_class_weights(launch):
    labels = torch.randint(3, (14, 8, 12))
    labels[torch.rand(14, 8, 12) < torch.rand(14, 1, 1)] = 255
    labels[:2] = 255  # A whole slice.
    text = (ROOT / "examples/unet.model").read_text().replace("255 }", "255 class_weights: [0.5, 2, 7] }")
    model, data = UNet(), torch.randn(14, 1, 8, 12)

    def loss(logits, target):
        return F.cross_entropy(logits, target, torch.tensor([0.5, 2, 7]).double(), ignore_index=255)

    job = assert_trains_like(launch, model, text, {"data": data, "label": labels}, loss, lr=0.03)
    right = (model(data.double()).argmax(1) == labels)[labels != 255]
    assert job.metrics[-1]["val_accuracy"] == pytest.approx(right.double().mean().item())


class Saturating(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1)

    def forward(self, x):
        return self.second(self.first(x).tanh())


def test_fill_values_reach_no_further_than_their_windows(launch):
    text = """
        input { name: "data" }
        layer { name: "first" conv { channels: 32 kernel: 3 padding: 1 } }
        layer { tanh {} }
        layer { name: "second" conv { channels: 32 kernel: 3 padding: 1 } }
        loss { type: mse }
    """
    data = torch.randn(6, 32, 16, 16)
    data[:, 5, 6, 9] = 1e20
    data[::2, 7, 11:, :3] = -1e12
    arrays = {"data": data, "label": torch.randn(6, 32, 16, 16)}
    assert_trains_like(launch, Saturating(), text, arrays, F.mse_loss)


MOBILE = """
input { name: "data" }
layer { name: "expand" conv { channels: 12 kernel: 1 } }
layer { relu6 {} }
layer { name: "depthwise" conv { channels: 12 kernel: 3 padding: 1 groups: 12 } }
layer { name: "wide" hardswish {} }
layer { global_average_pool {} }
layer { name: "squeeze" dense { units: 3 } }
layer { silu {} }
layer { name: "excite" dense { units: 12 } }
layer { name: "gate" hardsigmoid {} }
layer { input: ["wide", "gate"] multiply {} }
layer { name: "project" conv { channels: 4 kernel: 1 } }
layer { input: ["project", "data"] add {} }
layer { name: "up" transposed_conv { channels: 6 kernel: 3 stride: 2 padding: 1 output_padding: 1 groups: 2 } }
layer { upsample { factor: [1, 2] } }
layer { slice { axis: 2 begin: 1 end: -2 } }
layer { softmax { axis: 0 } }
layer { global_average_pool {} }
loss { type: mse }
"""


class Mobile(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand, self.depthwise = nn.Conv2d(4, 12, 1), nn.Conv2d(12, 12, 3, padding=1, groups=12)
        self.squeeze, self.excite, self.project = nn.Linear(12, 3), nn.Linear(3, 12), nn.Conv2d(12, 4, 1)
        self.up = nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2)

    def forward(self, x):
        wide = F.hardswish(self.depthwise(F.relu6(self.expand(x))))
        gate = F.hardsigmoid(self.excite(F.silu(self.squeeze(wide.mean((2, 3))))))
        larger = self.up(self.project(wide * gate[:, :, None, None]) + x)
        return F.interpolate(larger, scale_factor=(1, 2))[..., 1:-2].softmax(1).mean((2, 3))


def test_a_mobilenet_block_with_squeeze_and_excitation(launch):
    arrays = {"data": 5 * torch.randn(14, 4, 5, 6), "label": torch.rand(14, 6)}
    assert_trains_like(launch, Mobile(), MOBILE, arrays, F.mse_loss, lr=1)


RAGGED = """
input { name: "data" }
input { name: "steps" }
layer { name: "rnn" KIND { hidden: 5 layers: 2 bidirectional: true lengths: "steps" } }
layer { name: "states" input: "rnn.STATE" flatten {} }
layer { name: "all" input: "rnn" flatten {} }
layer { input: ["rnn.last", "states", "all"] concat {} }
layer { name: "fc" dense { units: 3 } }
loss { type: cross_entropy }
"""


class Ragged(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.fc = kind(3, 5, 2, batch_first=True, bidirectional=True), nn.Linear(100, 3)

    def forward(self, x, steps):
        packed, state = self.rnn(pack_padded_sequence(x, steps, batch_first=True, enforce_sorted=False))
        sequence = pad_packed_sequence(packed, batch_first=True, total_length=7)[0]
        state = state[1] if isinstance(state, tuple) else state
        last = sequence[torch.arange(len(x)), steps - 1]
        return self.fc(torch.cat([last, state.transpose(0, 1).flatten(1), sequence.flatten(1)], 1))


@pytest.mark.parametrize(("kind", "state"), [(nn.LSTM, "c"), (nn.GRU, "h")])
def test_a_bidirectional_layer_on_ragged_sequences(launch, kind, state):
    data, steps = torch.randn(14, 7, 3), torch.randint(1, 8, (14,))
    data[torch.arange(7) >= steps[:, None]] = torch.nan  # Nothing may read the padding.
    text = RAGGED.replace("KIND", kind.__name__.lower()).replace("STATE", state)
    arrays = {"data": data, "steps": steps, "label": torch.randint(3, (14,))}
    assert_trains_like(launch, Ragged(kind), text, arrays, F.cross_entropy)
    np.savez(launch.folder / "long.npz", data=np.zeros((1, 7, 3)), steps=[8], label=[0])
    assert "has the steps 8" in launch.refused("--model=net.model", "--data_train=long.npz")


def holder(**parts):
    module = nn.Module()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


class Peephole(nn.Module):
    def __init__(self, reverse=False):
        super().__init__()
        peeps = {name: holder(peep=holder(weight=nn.Parameter(torch.randn(32)))) for name in ("write", "keep", "show")}
        self.rnn = holder(gates=nn.Linear(34, 128), c0=nn.Parameter(torch.randn(32)), **peeps)
        self.fc, self.reverse = nn.Linear(32, 1), reverse

    def forward(self, x, steps=None):
        rnn, outputs = self.rnn, {}
        h, c = x.new_zeros(len(x), 32), rnn.c0.expand(len(x), 32)
        for t in range(x.shape[1])[:: -1 if self.reverse else 1]:
            i, f, g, o = rnn.gates(torch.cat([x[:, t], h], 1)).chunk(4, 1)
            new_c = (f + rnn.keep.peep.weight * c).sigmoid() * c + (i + rnn.write.peep.weight * c).sigmoid() * g.tanh()
            new_h = (o + rnn.show.peep.weight * new_c).sigmoid() * new_c.tanh()
            runs = torch.tensor(True) if steps is None else (t < steps)[:, None]
            h, c, outputs[t] = new_h.where(runs, h), new_c.where(runs, c), new_h * runs
        return self.fc(torch.stack([outputs[t] for t in sorted(outputs)], 1))


PEEPHOLE = (ROOT / "examples/peephole.model").read_text()


def test_a_peephole_lstm_written_as_a_cell(launch):
    model, arrays = Peephole(), {"data": torch.randn(14, 6, 2), "label": torch.randn(14, 6, 1)}
    assert_trains_like(launch, model, PEEPHOLE, arrays, F.mse_loss)
    described = lockstep("describe", "--model=net.model", "--data_train=train.npz", cwd=launch.folder)
    assert f": {sum(p.numel() for p in model.parameters())} parameters" in described
    assert described.count("rnn.gates") == 1


def test_a_cell_that_runs_backward_on_ragged_sequences_with_missing_labels(launch):
    steps, labels = torch.randint(7, (14,)), torch.randn(14, 6, 1)
    labels[torch.arange(6) >= steps[:, None]] = torch.nan
    text = PEEPHOLE.replace('block: "step"', 'block: "step" reverse: true lengths: "steps"')
    text = text.replace("type: mse", "type: mse ignore: nan") + 'input { name: "steps" }'
    arrays = {"data": torch.randn(14, 6, 2), "steps": steps, "label": labels}

    def loss(outputs, target):
        return F.mse_loss(outputs[~target.isnan()], target[~target.isnan()])

    assert_trains_like(launch, Peephole(reverse=True), text, arrays, loss)


def test_a_plain_lstm_as_a_cell_gives_the_built_in_ones_result(launch):
    built_in, loop = Lstm(), LstmLoop()
    names = {"fc.weight": "fc.weight", "fc.bias": "fc.bias"}
    for layer in range(3):
        for kind, part in [(kind, part) for kind in ("weight", "bias") for part in ("ih", "hh")]:
            names[f"lstm.{layer}.cell.{part}.{kind}"] = f"lstm.{kind}_{part}_l{layer}"
    loop.load_state_dict({name: built_in.get_parameter(other) for name, other in names.items()})
    data = torch.randn(20, 10, 1)
    torch.testing.assert_close(loop(data), built_in(data))  # The benchmark's peer is the same model.
    np.savez(launch.folder / "train.npz", data=data, label=torch.randn(20, 10, 1))
    flags = ["--data_train=train.npz", "--global_batch_size=8", "--lr=0.3", "--mom=0.9"]
    ours = launch("--model=lstm", oracle.save_start(built_in, launch.folder / "a.safetensors"), *flags).weights
    cell = f"--model={ROOT}/tools/bench/lstm_cell.model"
    written = launch(cell, oracle.save_start(loop, launch.folder / "b.safetensors"), *flags).weights
    for name, other in names.items():
        np.testing.assert_allclose(written[name], ours[other], atol=1e-6, equal_nan=False)
        assert np.abs(ours[other] - built_in.get_parameter(other).detach().numpy()).max() > 1e-5


def test_clipping_and_tables_go_by_the_counted_labels(launch):
    text = """input { name: "data" } layer { name: "0" embedding { rows: 9 width: 4 } }
        layer { name: "1" dense { units: 3 } } loss { type: cross_entropy ignore: -100 }"""
    model, labels = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3)), torch.randint(3, (12, 5))
    labels[torch.rand(12, 5) < 0.5] = -100
    (launch.folder / "net.model").write_text(text)
    np.savez(launch.folder / "train.npz", data=(ids := torch.randint(9, (12, 5))), label=labels)
    flags = ["--model=net.model", "--data_train=train.npz", "--shuffle=false", "--global_batch_size=6", "--lr=0.5"]
    job = launch("-n", 2, "--slices=3", oracle.save_start(model, launch.folder / "s"), *flags, "--clip_norm=0.3")
    norms = []
    oracle.train(
        model,
        torch.optim.SGD(model.parameters(), 0.5),
        lambda logits, target: F.cross_entropy(logits.mT, target),
        [ids],
        labels,
        6,
        epochs=5,
        before_step=lambda _: norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3)),
    )
    assert min(norms) < 0.3 < max(norms)
    oracle.assert_same_weights(job.weights, model)
    (launch.folder / "net.model").write_text(text.replace("ignore: -100", ""))
    assert "needs `ignore` in the model's loss" in launch.refused(*flags)


def test_labels_for_pixels_may_be_nan_and_are_never_left_behind_by_augmentation(launch):
    text = (ROOT / "examples/unet.model").read_text().replace("ignore: 255", "ignore: nan")
    (launch.folder / "net.model").write_text(text)
    np.savez(launch.folder / "t.npz", data=np.ones((4, 1, 8, 8)), label=np.full((4, 8, 8), [1, np.nan] * 4))
    flags = ["--model=net.model", "--data_train=t.npz"]
    assert launch(*flags, "--lr=1").metrics[-1]["train_accuracy"] == 1
    for flag in ("--random_mirror", "--resize=12"):
        assert "move only the image" in launch.refused(*flags, flag)


@pytest.mark.parametrize(
    ("tail", "label", "words"),
    [
        ("loss { type: binary_cross_entropy }", np.full((4, 2), 255, np.uint8), "needs numbers from 0 to 1"),
        ("loss { type: binary_cross_entropy }", np.full((4, 2), -1), "has the label -1"),
        ("loss { type: cross_entropy ignore: 9 }", np.full(4, 9), "no label counts"),
        ("loss { type: cross_entropy class_weights: [0, 1] }", np.zeros(4), "no label counts"),
        ("layer { softmax {} } loss { type: cross_entropy }", np.zeros(4), "give it the `input` 'fc'"),
    ],
)
def test_a_loss_that_could_learn_nothing_is_refused(launch, tail, label, words):
    (launch.folder / "net.model").write_text('input { name: "data" } layer { name: "fc" dense { units: 2 } }' + tail)
    np.savez(launch.folder / "t.npz", data=np.ones((4, 3)), label=label)
    assert words in launch.refused("--model=net.model", "--data_train=t.npz")


def test_lengths_that_no_layer_reads_get_a_warning(launch):
    text = """input { name: "data" } input { name: "steps" }
        layer { name: "r" input: "data" gru { hidden: 2 %s } } loss { type: mse input: "r.last" }"""
    np.savez(launch.folder / "t.npz", data=np.ones((4, 3, 1)), steps=np.arange(4), label=np.zeros((4, 2)))
    for option in ("", 'lengths: "steps"'):
        (launch.folder / "net.model").write_text(text % option)
        log = launch("--model=net.model", "--data_train=t.npz").log
        assert ("no layer reads the input 'steps'" in log) == (not option)


def test_text_that_is_padded_on_the_right_is_learned_with_lengths(launch):
    random = np.random.default_rng(0)
    words, lengths = random.integers(1, 9, (400, 60)), random.integers(2, 9, 400)
    labels = words[np.arange(400), lengths - 1] % 2
    np.savez(launch.folder / "text.npz", data=words * (np.arange(60) < lengths[:, None]), n=lengths, label=labels)
    text = """input { name: "data" } input { name: "n" } layer { embedding { rows: 9 width: 8 dense: true } }
        layer { name: "r" lstm { hidden: 8 lengths: "n" } } layer { input: "r.last" dense { units: 2 } }
        loss { type: cross_entropy } metric { type: accuracy }"""
    flags = ["--model=net.model", "--data_train=text.npz", "--val_split=0.25", "--optimizer=adam", "--lr=0.02"]
    accuracies = []
    for model in (text, text.replace('lengths: "n"', "")):
        (launch.folder / "net.model").write_text(model)
        accuracies.append(launch(*flags, "--global_batch_size=20").metrics[-1]["val_accuracy"])
    assert accuracies[0] > 0.95
    assert accuracies[1] < 0.7


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ('next: "new_h"', 'next: "gates"', "the state 'h': expected 'rnn.gates' to have the shape [32], found [128]"),
        ('next: "new_h"', 'next: "newh"', "the state 'h': there is no input or earlier layer 'newh'"),
        ('next: "new_h"', "", "the state 'h' needs `next`"),
        ('"g" tanh', '"g" batch_norm', "line 26: a cell's block cannot have a layer of the type batch_norm"),
        ('"begin = 3 * hidden"', '"begin = 5 * hidden"', "line 22, layer rnn.o: axis 0 of 'rnn.gates' [128] has no"),
        (
            '"fc" dense { units: 1 }',
            '"fc" input: "rnn.c" dense { units: 1 } } layer { group_norm { groups: 2 }',
            "of 2",
        ),
        ("type: mse", "type: mse class_weights: 1", "class_weights are for cross_entropy"),
        ("type: mse", "type: cross_entropy class_weights: [1, 2]", "class_weights must be 1 number"),
    ],
)
def test_mistakes_in_a_model_are_named(tmp_path, old, new, error):
    (tmp_path / "net.model").write_text(PEEPHOLE.replace(old, new))
    assert error in lockstep("describe", tmp_path / "net.model", expect=2)
