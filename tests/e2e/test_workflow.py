"""From a folder or a spreadsheet to a model: splits, the best epoch, frozen tensors, scaling and shards."""

import csv
import json
import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from support import oracle
from support.jobs import LOCKSTEP, ROOT, TREE, lockstep, not_under_sanitizers
from torch import nn
from torch.nn import functional as F

LINEAR = 'input { name: "data" } layer { flatten {} } layer { name: "fc" dense { units: 1 } } loss { type: mse }\n'
CLASSIFIER = LINEAR.replace("units: 1", "units: 3").replace("mse }", "cross_entropy } metric { type: accuracy }")


def write_table(path, header, rows):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")


def column_of(path, name):
    with path.open(newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def labels_seen(launch, *flags):
    """Labels are powers of 2, and the model gives 0, so the sum of its errors tells which it has seen."""
    (launch.folder / "net.model").write_text(LINEAR.replace("mse", "l1"))
    width = 3 if "--window=3" in flags else 1
    start = (
        nn.ModuleDict({"fc": nn.Linear(width, 1)})
        .requires_grad_(False)
        .apply(lambda module: [p.zero_() for p in module.parameters()])
    )
    start_flag = oracle.save_start(start, launch.folder / "zeros")
    (line,) = launch("--model=net.model", start_flag, "--lr=0", "--num_epochs=1", *flags).metrics
    totals = [round(line["train_loss"] * line["samples"]), round(line["val_loss"] * line["val_samples"])]
    return [{row for row in range(24) if total >> row & 1} for total in totals]


def test_a_split_takes_each_sample_once_and_goes_by_the_seed(launch):
    write_table(launch.folder / "t.csv", "x,y", [(1, 2**row) for row in range(20)])
    flags = ["--data_train=t.csv", "--val_split=0.25"]
    train, val = labels_seen(launch, *flags, "-n", 1)
    assert (len(val), train | val, train & val) == (5, set(range(20)), set())
    assert labels_seen(launch, *flags, "-n", 3) == [train, val]
    assert labels_seen(launch, *flags, "--seed=1")[1] != val


def test_no_window_of_a_series_crosses_the_split(launch):
    write_table(launch.folder / "t.csv", "day,y", [(f"d{row}", 2**row) for row in range(20)])
    flags = ["--data_train=t.csv", "--window=3", "--window_label=last"]
    assert labels_seen(launch, *flags, "--val_split=0.3") == [set(range(3, 14)), set(range(17, 20))]
    assert "each part needs more than --window=3" in launch.refused(*flags, "--model=net.model", "--val_split=0.1")


def test_held_out_images_are_not_augmented(launch):
    oracle.save_images(launch.folder / "images.npz", 40)
    flags = ["--data_train=images.npz", "--val_split=0.5", "--lr=0", "--num_epochs=1"]
    (plain,), (mirrored,) = (launch(*flags, *more).metrics for more in ([], ["--random_mirror"]))
    assert mirrored["val_loss"] == plain["val_loss"]
    assert mirrored["train_loss"] != plain["train_loss"]


@pytest.fixture
def overfitting(launch):
    """Flags with which the validation loss falls for some epochs and then rises. They use all five options."""
    random = np.random.default_rng(0)
    features = random.normal(size=(600, 12))
    label = 23_000 + 1000 * (features[:, 0] + random.normal(size=600))
    np.savez(launch.folder / "train.npz", data=500 + 70 * features, label=label)
    (launch.folder / "net.model").write_text(
        'input { name: "data" } layer { name: "first" dense { units: 600 } } layer { relu {} }\n'
        'layer { name: "second" dense { units: 600 } } layer { relu {} } layer { name: "third" dense { units: 64 } }\n'
        'layer { relu {} } layer { name: "fc" dense { units: 1 } } loss { type: mse } metric { type: mae }'
    )
    flags = ["--model=net.model", "--data_train=train.npz", "--val_split=0.3", "--standardize", "--freeze=first,second"]
    return [*flags, "--optimizer=adam", "--lr=0.0003", "--global_batch_size=8", "--slices=4", "--threads=1"]


def test_the_best_epoch_is_kept_and_patience_ends_the_job(launch, overfitting):
    flags = [*overfitting, "--num_epochs=500", "--keep_best=val_loss", "--patience=4"]
    job = launch("-n", 1, *flags)
    losses = [line["val_loss"] for line in job.metrics]
    best = losses.index(min(losses))
    assert 0 < best == len(losses) - 5
    assert "Stopped early, after 4 epochs without a better val_loss" in job.log
    kept = (job.out / "best.safetensors").read_bytes()
    assert kept == launch("-n", 2, *overfitting, f"--num_epochs={best + 1}").bits != job.bits
    assert launch.resume(job).finish().figures == job.figures
    assert len(launch.resume(job, "--patience=6").finish().metrics) >= len(losses) + 2


def test_all_five_options_are_exact_through_faults_and_a_resume(launch, overfitting):
    flags = [*overfitting, "--num_epochs=500", "--keep_best=val_mae", "--patience=40"]
    reference = launch("-n", 1, "-s", 1, *flags)
    job = launch.start("-n", 3, "-s", 2, *flags)
    for step, name in [(30, "scheduler"), (100, "server 1"), (200, "worker 2")]:
        job.reach(step).process_of(name).kill()
    job.wait_for("was lost", 3).process.send_signal(signal.SIGINT)
    job.finish(130)
    resumed = launch.resume(job, "-n", 2).finish()
    assert "Stopped early" in resumed.log
    assert (resumed.bits, resumed.figures) == (reference.bits, reference.figures)
    assert (job.out / "best.safetensors").read_bytes() == (reference.out / "best.safetensors").read_bytes()


def test_a_best_model_that_has_gone_is_not_claimed_and_patience_leaves_its_figure(launch, overfitting):
    job = launch(*overfitting, "--num_epochs=500", "--patience=2")
    more = f"--num_epochs={len(job.metrics) + 1}"
    assert "; its model is in " in launch.resume(job, "--patience=0", more).finish().log
    (job.out / "best.safetensors").unlink()
    assert re.search("warning: the best val_loss, .* has since been removed", launch.resume(job).finish().log)


def test_the_best_accuracy_is_the_highest_and_may_be_the_last_epochs(launch):
    job = launch("--num_epochs=2", "--val_split=0.5", "--keep_best=val_accuracy")
    assert job.metrics[1]["val_accuracy"] > job.metrics[0]["val_accuracy"]
    assert (job.out / "best.safetensors").read_bytes() == job.bits


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--keep_best=val_acuracy"], "did you mean 'val_accuracy'?"),
        (["--patience=2", "--benchmark"], "the best epoch goes by val_loss, so it needs --val_split or --data_val"),
        (["--val_split=0.1", "--data_val=x.npz"], "give --val_split or --data_val, not both"),
        (["--val_split=10"], "--val_split must be at most 0.99"),
        (["--val_split=0.00001"], "holds out no sample"),
        (["--freeze=cnov1"], "no tensor's name begins with 'cnov1'; did you mean 'conv1'?"),
        (["--freeze=conv,fc"], "leaves no weight to train"),
        (["--standardize"], "for images, give --rgb_mean and --rgb_std"),
    ],
)
def test_options_that_cannot_work_are_refused(launch, flags, error):
    assert error in launch.refused(*flags)


FREEZABLE = """
input { name: "data" }
layer { name: "0" conv { channels: 4 kernel: 3 } }
layer { name: "1" batch_norm {} }
layer { tanh {} }
layer { flatten {} }
layer { name: "4" dense { units: 3000 } }
layer { tanh {} }
layer { name: "6" dense { units: 3 } }
loss { type: cross_entropy }
"""


@pytest.mark.parametrize("frozen", ["0,1,4", "1,4.weight", "1.running,4"])
def test_frozen_tensors_neither_change_nor_travel(launch, frozen):
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(144, 3000), nn.Tanh()]
    model = nn.Sequential(*layers, nn.Linear(3000, 3))
    for values in (model[1].running_mean, model[1].running_var, model[1].weight.data):
        values.uniform_(0.5, 2)
    (launch.folder / "net.model").write_text(FREEZABLE)
    arrays = oracle.save_images(launch.folder / "train.npz", 60, shape=(1, 8, 8), classes=3)
    flags = ["--model=net.model", "--data_train=train.npz", "--shuffle=false", "--global_batch_size=6", "--lr=0.01"]
    flags += [oracle.save_start(model, launch.folder / "start"), "--mom=0.9", "--wd=0.1", "--transport=tcp"]
    job = launch("-n", 2, "-s", 3, *flags, f"--freeze={frozen}", "--num_epochs=2")
    for name, value in load_file(launch.folder / "start").items():
        if name.startswith(tuple(frozen.split(","))):
            assert np.array_equal(job.weights[name], value)
    assert job.node("worker 0")["tcp_bytes"] < 3 * 4 * 144 * 3000  # In 20 steps.
    assert "4.weight:moment1" not in load_file(job.checkpoints[-1] / "optimizer.safetensors")
    model[1].eval().train = lambda _: None
    trained = [value for name, value in model.named_parameters() if not name.startswith(tuple(frozen.split(",")))]
    optimizer = torch.optim.SGD(trained, 0.01, 0.9, weight_decay=0.1)
    oracle.train(model, optimizer, F.cross_entropy, [arrays["data"]], arrays["label"], 6, epochs=2)
    oracle.assert_same_weights(job.weights, model)


def test_a_frozen_table_is_read_and_never_updated(launch):
    (launch.folder / "net.model").write_text(
        CLASSIFIER.replace("layer {", 'layer { name: "words" embedding { rows: 9 width: 4 } } layer {', 1)
    )
    np.savez(launch.folder / "train.npz", data=np.arange(9), label=np.arange(9) % 3)
    flags = ["--model=net.model", "--data_train=train.npz", "--wd=0.1", "--lr=0.1"]
    start, end = (launch(*flags, "--freeze=words", f"--num_epochs={epochs}").weights for epochs in (0, 3))
    assert np.array_equal(start["words.weight"], end["words.weight"])
    assert not np.array_equal(start["fc.weight"], end["fc.weight"])


def test_standardizing_is_training_on_scaled_numbers_with_results_in_the_files_units(launch):
    random = np.random.default_rng(0)
    rows = np.column_stack([1.7e9 + random.normal(size=30), 3 * random.random(30), np.full(30, 7.1)])
    rows = np.column_stack([rows, 23_000 + 900 * rows[:, 1]])
    write_table(launch.folder / "all.csv", "a,b,same,y", rows)
    write_table(launch.folder / "part0.csv", "a,b,same,y", rows[:10])
    write_table(launch.folder / "part1.csv", "same,b,a,y", rows[10:, [2, 1, 0, 3]])
    (launch.folder / "net.model").write_text(LINEAR + "metric { type: mae } metric { type: rmse }")
    model = nn.ModuleDict({"fc": nn.Linear(3, 1)})
    flags = ["--model=net.model", oracle.save_start(model, launch.folder / "start"), "--standardize", "--lr=0.1"]
    flags += ["--global_batch_size=30", "--data_val=all.csv"]
    jobs = [launch(*flags, f"--data_train={path}") for path in ("all.csv", "part{rank}.csv")]
    mean, deviation = rows.mean(0), np.where(rows.std(0) < 1e-9, 1, rows.std(0))
    scaled = torch.tensor((rows - mean) / deviation)
    oracle.train(model.fc, torch.optim.SGD(model.parameters(), 0.1), F.mse_loss, [scaled[:, :3]], scaled[:, 3:], 30, 5)
    predictions = model.fc(scaled[:, :3]).detach().numpy()[:, 0] * deviation[3] + mean[3]
    errors = predictions - rows[:, 3]
    expected = {"val_loss": (errors**2).mean(), "val_mae": abs(errors).mean(), "val_rmse": (errors**2).mean() ** 0.5}
    for job in jobs:
        oracle.assert_same_weights(job.weights, model)
        evaluated = json.loads(lockstep("eval", job.out, "--data_val=all.csv", cwd=launch.folder))
        for figures in (job.metrics[-1], evaluated):
            assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-4)
        lockstep("predict", job.out, "--data=part1.csv", "--out=p.csv", cwd=launch.folder)
        assert np.double(column_of(launch.folder / "p.csv", "prediction")) == pytest.approx(predictions[10:], abs=0.05)
    again = ["--model=net.model", f"--init_from={jobs[0].out}/model.safetensors", "--num_epochs=0"]
    assert "had another mean or deviation" in launch(*again, "--data_train=part0.csv", "--standardize").log
    assert "--standardize=true then, no --standardize now" in launch(*again, "--data_train=all.csv").log


def test_standardizing_leaves_padding_out_and_keeps_the_units_of_a_part_of_the_prediction(launch):
    random = np.random.default_rng(0)
    data, lengths = random.normal(100, size=(20, 5, 1)), random.integers(1, 6, 20)
    data[np.arange(5) >= lengths[:, None]] = np.nan
    np.savez(launch.folder / "t.npz", data=data, n=lengths, label=data + 23_000, other=data)
    text = """input { name: "data" } input { name: "n" } layer { name: "r" gru { hidden: 3 lengths: "n" } }
        layer { name: "fc" dense { units: 1 } } layer { name: "first" slice { end: 1 } } output: ["first", "r"]
        loss { type: mse input: "fc" ignore: nan }"""
    (launch.folder / "net.model").write_text(text)
    job = launch(*(flags := ["--model=net.model", "--data_train=t.npz", "--standardize"]))
    assert f"the data, whose mean is {np.nanmean(data):g} and whose deviation is {np.nanstd(data):g}" in job.log
    predict = [LOCKSTEP, "predict", job.out, "--data=t.npz", "--out=p.npy"]
    assert "warning" not in launch.spawn(predict).finish().log
    np.testing.assert_allclose(np.load(launch.folder / "p.npy"), 23_100, atol=5)
    assert "warning: the output 'r' is not what the loss reads" in launch.spawn([*predict, "--output=r"]).finish().log
    (launch.folder / "net.model").write_text(text + 'metric { type: mae target: "other" }')
    assert "must be errors against the loss's target" in launch.refused(*flags)


def test_flags_and_files_that_would_mix_up_a_trained_models_columns_or_classes(launch):
    rows = [("1,250", "0,125", "ant"), ("0,125", "1,250", "bee"), ("2,500", "2,500", "cat")]
    (launch.folder / "t.csv").write_text("a;b;kind\n" + "".join(";".join(row) + "\n" for row in rows))
    write_table(launch.folder / "two.csv", "a,b,kind", [(0, 1, "bee"), (1, 1, "cat")])
    write_table(launch.folder / "numbers.csv", "a,b,kind", [(0, 1, 1), (1, 1, 2)])
    (launch.folder / "net.model").write_text(CLASSIFIER)
    job = launch("--model=net.model", "--data_train=t.csv", "--csv_decimal=comma", "--label_column=kind")

    def evaluate(data, *flags, expect=0):
        return launch.spawn([LOCKSTEP, "eval", job.out, f"--data_val={data}", *flags]).finish(expect)

    figures = evaluate("t.csv", "--csv_decimal=comma").last_line
    assert evaluate("t.csv").last_line == evaluate("t.csv", "--feature_columns=b,a").last_line == figures
    assert "takes the place of training's a,b" in evaluate("t.csv", "--feature_columns=b,b").log
    assert "are numbers, but the classes have names, so 0 is taken for 'ant'" in evaluate("numbers.csv").log
    (launch.folder / "bare.csv").write_text("0,1,bee\n1,1,cat\n")
    assert "has no header, and so no column 'kind'; add the header" in evaluate("bare.csv", expect=2).last_line
    tuned = launch("--model=net.model", f"--init_from={job.out}/model.safetensors", "--data_train=two.csv")
    assert "class 0 was 'ant' then, and is 'bee' now" in tuned.log


def test_shards_are_matched_by_their_classes_and_columns(launch):
    kinds = {"ant": (1, 0), "bee": (0, 1), "cat": (-1, -1)}
    write_table(launch.folder / "0.csv", "a,b,kind", [(*kinds[name], name) for name in ("bee", "cat") * 4])
    write_table(launch.folder / "1.csv", "b,a,kind", [(*kinds[name][::-1], name) for name in ("ant", "cat") * 3])
    write_table(launch.folder / "val.csv", "kind,a,b", [(name, *values) for name, values in kinds.items()])
    (launch.folder / "net.model").write_text(CLASSIFIER)
    flags = ["--model=net.model", "--data_train={rank}.csv", "--lr=0.5", "--threads=1"]
    job = launch(*flags, "--data_val=val.csv", "--num_epochs=20")
    assert "Classes (samples): 'ant' (3), 'bee' (4), 'cat' (7)" in job.log
    assert job.metrics[-1]["val_accuracy"] == 1
    lockstep("predict", job.out, "--data=val.csv", "--out=p.csv", cwd=launch.folder)
    assert column_of(launch.folder / "p.csv", "prediction") == list(kinds)
    assert launch.resume(launch(*flags, "--num_epochs=9"), "-n", 1, "--num_epochs=20").finish().bits == job.bits
    adopting = launch.start(*flags, "--num_epochs=3000", "--max_restarts=0").reach(5)
    adopting.process_of("worker 1").kill()
    assert adopting.finish().bits == launch(*flags, "--num_epochs=3000").bits
    assert launch(*flags, "--val_split=0.5").metrics[0]["val_samples"] == 7
    write_table(launch.folder / "val.csv", "kind,a,b", [("dog", 1, 1)])
    assert "found 'dog'" in launch(*flags, "--data_val=val.csv", expect=2).last_line
    write_table(launch.folder / "1.csv", "kind,a,b", [(1, 1, 1)])
    assert "name the label with --label_column" in launch.refused(*flags)
    write_table(launch.folder / "1.csv", "a,c,kind", [(1, 1, "ant")])
    assert "0.csv has data [2] named a/b/kind and 1.csv has data [2] named a/c/kind" in launch.refused(*flags)


def test_the_help_of_launch_has_examples_a_dozen_flags_and_then_headings():
    examples, first, *rest = lockstep("launch", "--help").split("\n\n")[2:]
    assert examples.startswith("Examples\n  lockstep launch")
    assert len(re.findall(r"^  --", first, re.MULTILINE)) == 12
    flags = re.findall(r"^  --(\w+)=", "\n".join([first, *rest]), re.MULTILINE)
    of_jobs = set(re.findall(r"^  --(\w+)=", lockstep("node", "--help"), re.MULTILINE))
    assert len(flags) == len(set(flags))
    assert set(flags) > of_jobs
    assert not of_jobs & set(re.findall(r"^  --(\w+)=", rest[-1], re.MULTILINE)), "a job's flag lacks its heading"


def follow_tutorial(launch, name):
    commands = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL))
    (launch.folder / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(TREE / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    return launch.spawn(["bash", "-eo", "pipefail", "-c", commands], env={"PATH": path}).finish()


@not_under_sanitizers
def test_the_tutorial_on_images(launch):
    try:
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download the model from Hugging Face: {error}")
    assert "warning" not in follow_tutorial(launch, "tutorial-images.md").log
    samples, found = (column_of(launch.folder / "classes.csv", name) for name in ("sample", "prediction"))
    assert np.mean([Path(sample).name.startswith(name) for sample, name in zip(samples, found, strict=True)]) > 0.9


@not_under_sanitizers
def test_the_tutorial_on_forecasting_beats_repeating_the_last_value(launch):
    job = follow_tutorial(launch, "tutorial-forecast.md")
    assert "warning" not in job.log
    sales = np.double(column_of(launch.folder / "sales.csv", "sales"))
    forecasts = np.double(column_of(launch.folder / "forecast.csv", "prediction_13"))
    assert float(job.last_line) == forecasts[-1]
    days = len(sales) // 5
    repeating = abs(np.diff(sales))[-days:].mean()
    assert repeating == pytest.approx(2000, rel=0.15)
    assert abs(forecasts[-days - 1 : -1] - sales[-days:]).mean() < 0.6 * repeating
    assert float(re.search(r"The best val_mae, (\S+),", job.log)[1]) < repeating

    unscaled = launch("--model=lstm", "--data_train=sales.csv", "--window=14", "--optimizer=adam").log
    assert re.search(r"warning: the column 'sales' has numbers of about 2\d{4}, .* give --standardize", unscaled)
    assert re.search("the loss has not moved .* give --standardize", unscaled)
    assert "learning rate" not in unscaled
