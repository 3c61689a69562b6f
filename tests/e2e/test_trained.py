"""A trained model explains itself: `eval` and `predict` need nothing but it and the data."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support.jobs import LOCKSTEP, ROOT, Launcher, lockstep

CLASSIFIER = """
variable: "num_classes = 2"
input { name: "data" }
layer { flatten {} }
layer { name: "fc" dense {} set: "units = num_classes" }
loss { type: cross_entropy }
metric { type: accuracy }
"""
REGRESSION = 'input { name: "data" }\nlayer { flatten {} }\nlayer { name: "fc" dense { units: 1 } }\nloss { type: mse }'
COLOURS = {"=SUM(1,2)": (200, 40, 40), "bée": (40, 200, 40), 'say "cat"': (40, 40, 200)}
SCALING = ["--image_shape=3,4,4", "--rgb_mean=90,100,110", "--rgb_std=50,60,70", "--random_crop"]
QUICK = ["-n", 1, "--num_epochs=10", "--global_batch_size=6", "--lr=0.05", "--threads=1"]


def evaluate(*flags, **options):
    return json.loads(lockstep("eval", *flags, **options))


def rows_of(path, **options):
    with path.open(newline="") as file:
        return list(csv.DictReader(file, **options))


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """A folder with the images in `all`, the last two classes in `some`, and the job that has learned them."""
    folder = tmp_path_factory.mktemp("pictures")
    random = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder / "all" / name).mkdir(parents=True)
        for number in range(4):
            pixels = colour + random.integers(-30, 30, (16, 16, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / "all" / name / f"{number}.png")
    shutil.copytree(folder / "all", folder / "some", ignore=shutil.ignore_patterns("=*"))
    (folder / "net.model").write_text(CLASSIFIER)
    launcher = Launcher(folder)
    job = launcher(*QUICK, *SCALING, "--model=net.model", "--num_classes=3", "--data_train=all", "--data_val=some")
    (folder / "net.model").rename(folder / "moved.model")
    yield folder, job
    launcher.stop()


def test_eval_has_the_model_the_classes_and_the_scaling_of_training(pictures):
    folder, job = pictures
    weights = job.out / "model.safetensors"
    expected = {name: value for name, value in job.metrics[-1].items() if name.startswith("val_")}
    assert expected["val_accuracy"] == 1
    for model in ([job.out], [weights], [job.checkpoints[-1]], ["--model=moved.model", f"--init_from={weights}"]):
        assert evaluate(*model, "--data_val=some", cwd=folder) == pytest.approx(expected, rel=1e-5)


def test_a_flag_wins_over_the_file_with_a_warning(pictures, launch):
    folder, job = pictures
    other = launch.spawn([LOCKSTEP, "eval", job.out, f"--data_val={folder}/some", "--rgb_mean=0,0,0"])
    assert "warning: the flags differ from training's: --rgb_mean=90,100,110 then, --rgb_mean=0,0,0 now" in (
        other.finish().log
    )
    assert json.loads(other.last_line)["val_loss"] != pytest.approx(job.metrics[-1]["val_loss"], rel=1e-3)


def test_init_from_warns_of_other_preprocessing_and_other_classes(pictures, launch):
    folder, job = pictures
    flags = [*QUICK, f"--model={folder}/moved.model", "--num_classes=3", f"--init_from={job.out}/model.safetensors"]
    assert "other preprocessing" not in launch(*flags, *SCALING, f"--data_train={folder}/all").log
    shutil.copytree(folder / "all", launch.folder / "all")
    (launch.folder / "all/bée").rename(launch.folder / "all/dog")
    log = launch(*flags, *SCALING[:-1], "--data_train=all").log
    assert "--random_crop=true then, no --random_crop now; class 1 was 'bée' then, and is 'dog' now" in log


def test_an_unknown_class_is_named(pictures, tmp_path):
    shutil.copytree(pictures[0] / "some/bée", tmp_path / "val/Bée")
    error = lockstep("eval", pictures[1].out, "--data_val=val", cwd=tmp_path, expect=2)
    assert "val has the class 'Bée', which the training data lacks" in error


def test_figures_for_each_class(pictures, tmp_path):
    folder, job = pictures
    shutil.copytree(folder / "some", tmp_path / "val")
    (tmp_path / 'val/say "cat"/0.png').rename(tmp_path / "val/bée/wrong.png")
    figures = evaluate(job.out, "--data_val=val", "--per_class", "--batch_size=3", cwd=tmp_path)
    assert figures["val_accuracy"] == 7 / 8
    assert figures["classes"] == [
        {"name": "=SUM(1,2)", "samples": 0, "recall": None, "precision": None},
        {"name": "bée", "samples": 5, "recall": 0.8, "precision": 1},
        {"name": 'say "cat"', "samples": 3, "recall": 1, "precision": 0.75},
    ]


def test_rec_files_that_were_packed_one_by_one_are_matched_by_name(pictures, launch):
    folder, job = pictures
    for name in ("all", "some"):
        lockstep("pack", folder / name, launch.folder / f"{name}.rec")
    flags = [f"--model={folder}/moved.model", "--num_classes=3", "--data_train=all.rec", "--data_val=some.rec"]
    packed = launch(*QUICK, *SCALING, *flags)
    assert packed.bits == job.bits
    assert packed.figures == job.figures
    listed = launch.folder / "some.classes"
    listed.write_bytes(b"\xef\xbb\xbf" + listed.read_bytes().replace(b"\n", b" \r\n") + b"\r\n")
    assert evaluate(job.out, "--data_val=some.rec", cwd=launch.folder)["val_accuracy"] == 1
    shutil.copy(launch.folder / "all.classes", listed)
    assert "some.classes is not the list" in lockstep(
        "eval", job.out, "--data_val=some.rec", cwd=launch.folder, expect=2
    )


def test_predict_takes_a_flat_folder_or_one_image_and_its_text_stays_text(pictures, tmp_path):
    folder, job = pictures
    (tmp_path / "@new").mkdir()
    for number, name in enumerate(COLOURS):
        shutil.copy(folder / "all" / name / "0.png", tmp_path / "@new" / f"{number}.png")
    for out in ("p.csv", "p.TSV", "p.npy"):
        lockstep("predict", job.out, "--data=@new", f"--out={out}", "--batch_size=2", cwd=tmp_path)
    rows = rows_of(tmp_path / "p.csv")
    assert rows == rows_of(tmp_path / "p.TSV", delimiter="\t")
    assert [row["sample"] for row in rows] == [f"'@new/{number}.png" for number in range(3)]
    assert [row["prediction"] for row in rows] == ["'=SUM(1,2)", "bée", 'say "cat"']
    odds = np.exp(np.load(tmp_path / "p.npy"))
    assert [float(row["probability"]) for row in rows] == pytest.approx(odds.max(1) / odds.sum(1), rel=1e-5)
    lockstep("predict", job.out, "--data=1.png", "--out=../one.csv", cwd=tmp_path / "@new")
    (row,) = rows_of(tmp_path / "one.csv")
    assert (row["sample"], row["prediction"]) == ("1.png", "bée")


def test_classes_that_a_spreadsheet_would_change_stay_text(launch):
    changed, kept = ["007", "1e5", "10-19", "3:4", "1.50", "+1", "-inf", "1" * 17], ["7", "-1", "2.5", "e5", "3a"]
    for number, name in enumerate(changed + kept):
        (launch.folder / "all" / name).mkdir(parents=True)
        pixels = np.zeros((4, 4), np.uint8)
        pixels.flat[number] = 255
        Image.fromarray(pixels).save(launch.folder / "all" / name / "0.png")
    (launch.folder / "net.model").write_text(CLASSIFIER)
    flags = ["--model=net.model", "--num_classes=13", "--image_shape=1,4,4", "--data_train=all", "--lr=2"]
    job = launch(*QUICK, *flags)
    lockstep("predict", job.out, "--data=all", "--out=p.csv", cwd=launch.folder)
    found = {row["sample"].split("/")[1]: row["prediction"] for row in rows_of(launch.folder / "p.csv")}
    assert found == {name: "'" + name for name in changed} | {name: name for name in kept}


def write_table(path, columns, has_header=True):
    lines = [list(columns)] * has_header + [map(str, row) for row in zip(*columns.values(), strict=True)]
    path.write_text("".join(",".join(line) + "\n" for line in lines))


@pytest.mark.parametrize("has_header", [True, False])
def test_a_table_is_read_as_in_training_with_or_without_its_label(launch, has_header):
    length, width = np.random.default_rng(0).random((2, 12)).round(3)
    table = {"length": length, "width": width, "rings": (3 * length - width).round(3)}
    write_table(launch.folder / "train.csv", table, has_header)
    (launch.folder / "net.model").write_text(REGRESSION)
    job = launch(*QUICK, "--model=net.model", "--data_train=train.csv", "--data_val=train.csv")
    expected = np.stack([length, width], 1) @ job.weights["fc.weight"][0] + job.weights["fc.bias"]
    layouts = [["length", "width", "rings"], ["length", "width"]]
    layouts += [["rings", "width", "length"], ["width", "id", "length"]] * has_header
    for names in layouts:
        write_table(launch.folder / "new.csv", {name: table.get(name, range(12)) for name in names}, has_header)
        lockstep("predict", job.out, "--data=new.csv", "--out=p.csv", cwd=launch.folder)
        rows = rows_of(launch.folder / "p.csv")
        assert [row["sample"] for row in rows] == [str(number) for number in range(12)]
        assert [float(row["prediction"]) for row in rows] == pytest.approx(expected, abs=1e-5)
        if "rings" in names:
            loss = evaluate(job.out, "--data_val=new.csv", cwd=launch.folder)["val_loss"]
            assert loss == pytest.approx(job.metrics[-1]["val_loss"], rel=1e-5)
    assert "--per_class needs" in lockstep(
        "eval", job.out, "--data_val=train.csv", "--per_class", cwd=launch.folder, expect=2
    )


TABLES = {  # The training table's header and flags; and what is then evaluated, with which flags.
    "training's flags again": ("a,b,y", ["--label_column=y"], "y,b,a", ["--label_column=y"]),
    "another label": ("a,b,y", [], "z,b,a", ["--label_column=z"]),
    "chosen features": ("a,b,y", ["--label_column=y", "--feature_columns=b,a"], "y,b,a", ["--feature_columns=b,a"]),
    "names that repeat": ("a,a,y", [], "a,a,y", []),
    "a window": ("a,b,y", ["--window=2", "--window_label=last"], "y,b,a", []),
}


@pytest.mark.parametrize("case", TABLES)
def test_flags_and_names_that_choose_a_tables_columns(launch, case):
    header, flags, other_header, other_flags = TABLES[case]
    values = np.random.default_rng(0).random((12, 3)).round(3)
    other = values if header == other_header else values[:, ::-1]
    for name, names, rows in (("train", header, values), ("new", other_header, other)):
        np.savetxt(launch.folder / f"{name}.csv", rows, "%g", ",", header=names, comments="")
    (launch.folder / "net.model").write_text(REGRESSION)
    job = launch(*QUICK, "--model=net.model", "--data_train=train.csv", "--data_val=train.csv", *flags)
    loss = evaluate(job.out, "--data_val=new.csv", *other_flags, cwd=launch.folder)["val_loss"]
    assert loss == pytest.approx(job.metrics[-1]["val_loss"], rel=1e-5)
    if case not in ("a window", "names that repeat"):
        names = ",".join(name for name in other_header.split(",") if name not in "yz")
        np.savetxt(launch.folder / "bare.csv", other[:, 1:], "%g", ",", header=names, comments="")
        for name in ("bare", "train"):
            lockstep("predict", job.out, f"--data={name}.csv", f"--out={name}.npy", *other_flags, cwd=launch.folder)
        assert (launch.folder / "bare.npy").read_bytes() == (launch.folder / "train.npy").read_bytes()


def test_no_column_is_guessed_where_a_header_says_otherwise(launch):
    a, b, y = np.random.default_rng(0).random((3, 12)).round(3)
    (launch.folder / "net.model").write_text(REGRESSION)
    write_table(launch.folder / "bare.csv", {"a": a, "b": b, "y": y}, has_header=False)
    write_table(launch.folder / "id.csv", {"id": range(12), "a": a, "b": b})
    job = launch(*QUICK, "--model=net.model", "--data_train=bare.csv")
    assert "fc.weight" in lockstep("predict", job.out, "--data=id.csv", "--out=p.csv", cwd=launch.folder, expect=2)
    write_table(launch.folder / "numbers.csv", {"1": a, "2": b, "y": y})
    write_table(launch.folder / "other.csv", {"x": a, "1": b, "y": y})
    job = launch(*QUICK, "--model=net.model", "--data_train=numbers.csv")
    assert "no column '2'" in lockstep("eval", job.out, "--data_val=other.csv", cwd=launch.folder, expect=2)


def test_a_model_without_a_label_knows_its_columns(launch):
    a, b = np.random.default_rng(0).random((2, 12)).round(3)
    write_table(launch.folder / "train.csv", {"": range(12), "a": a, "b": 3 * b})
    write_table(launch.folder / "new.csv", {"b": 3 * b, "a": a})
    model = 'input { name: "data" }\nlayer { dense { units: 2 } }\nloss { type: mse target: "data" }'
    (launch.folder / "net.model").write_text(model)
    job = launch(*QUICK, "--model=net.model", "--data_train=train.csv", "--data_val=train.csv")
    for name in ("train", "new"):
        loss = evaluate(job.out, f"--data_val={name}.csv", cwd=launch.folder)["val_loss"]
        assert loss == pytest.approx(job.metrics[-1]["val_loss"], rel=1e-5)


def test_rows_of_pixels_for_a_built_in_model_whose_name_a_file_has(launch):
    pixels = np.random.default_rng(0).random((6, 784)).round(2)
    np.savetxt(launch.folder / "train.csv", np.c_[pixels, range(6)], "%g", ",")
    np.savetxt(launch.folder / "bare.csv", pixels, "%g", ",")
    (launch.folder / "lenet").write_text("my notes")
    job = launch(*QUICK, "--model=lenet", "--data_train=train.csv", "--image_shape=1,28,28")
    for name in ("train", "bare"):
        lockstep("predict", job.out, f"--data={name}.csv", f"--out={name}.npy", cwd=launch.folder)
    assert (launch.folder / "bare.npy").read_bytes() == (launch.folder / "train.npy").read_bytes()


def test_a_list_of_classes_that_is_outdated_missing_or_the_users_own(pictures, launch):
    folder, job = pictures
    listed, records = launch.folder / "a.classes", launch.folder / "a.rec"
    lockstep("pack", folder / "some", records)
    (launch.folder / "a.lst").write_text(f"0\t1\t{folder}/some/bée/0.png\n")
    lockstep("pack", launch.folder / "a.lst", records)
    assert not listed.exists()
    listed.write_text("mine\n")
    lockstep("pack", folder / "all", records)
    assert listed.read_text() == "mine\n"
    assert "has no list of classes" in launch.spawn([LOCKSTEP, "eval", job.out, "--data_val=a.rec"]).finish().log


def test_a_table_that_lacks_a_class_keeps_the_others_numbers(launch):
    table = {"kind": ["ant", "bee", "cat"] * 4, "x": [3, 0, 0] * 4, "y": [0, 3, 0] * 4, "z": [0, 0, 3] * 4}
    write_table(launch.folder / "train.csv", table)
    write_table(launch.folder / "val.csv", {name: values[1:3] for name, values in table.items()})
    (launch.folder / "net.model").write_text(CLASSIFIER)
    job = launch(*QUICK, "--model=net.model", "--num_classes=3", "--data_train=train.csv", "--label_column=kind")
    assert evaluate(job.out, "--data_val=val.csv", cwd=launch.folder)["val_accuracy"] == 1


def test_weights_without_a_description_or_with_an_unreadable_one(pictures, tmp_path):
    folder, job = pictures
    with safe_open(job.out / "model.safetensors", "numpy") as file:
        text = file.metadata()["lockstep"]
    cases = {None: "give --model", text[:-9]: "is damaged", "format: 2\nnovel: 1": "has format 2"}
    for description, error in cases.items():
        save_file(job.weights, tmp_path / "w.safetensors", {"lockstep": description} if description else None)
        assert error in lockstep("eval", tmp_path / "w.safetensors", f"--data_val={folder}/some", expect=2)
    assert "has no model.safetensors" in lockstep("eval", tmp_path, "--data_val=x", expect=2)


def test_the_stored_description_of_format_1_is_understood(tmp_path):
    stored = ROOT / "tests/formats/description-1"
    lockstep("predict", stored, f"--data={stored}/some.rec", f"--out={tmp_path}/p.csv")
    assert [row["prediction"] for row in rows_of(tmp_path / "p.csv")] == ["bée"] * 4 + ['say "cat"'] * 4
    expected = json.loads((stored / "eval.json").read_text())
    assert evaluate(stored, f"--data_val={stored}/some.rec") == pytest.approx(expected, rel=1e-4)
    assert load_file(stored / "model.safetensors")["fc.weight"].shape == (3, 48)
