"""Files that could be read in a plausible but wrong way, with no error to show it."""

import json

import numpy as np
import pytest
from PIL import Image
from support.jobs import LOCKSTEP
from support.reading import read_data

LAYERS = 'input { name: "data" } layer { flatten {} } layer { name: "fc" dense { units: %d } }'
REGRESSION = LAYERS % 1 + " loss { type: mse }"
CLASSIFIER = LAYERS % 4 + " loss { type: cross_entropy } metric { type: accuracy }"


def train(launch, model, data, *flags, **options):
    (launch.folder / "net.model").write_text(model)
    if "\n" in data:
        (launch.folder / "t.csv").write_text(data)
        data = "t.csv"
    return launch("-n", 1, "--model=net.model", f"--data_train={data}", "--num_epochs=1", *flags, **options)


def run(launch, *words, expect=0):
    return launch.spawn([LOCKSTEP, *words]).finish(expect)


def predict(launch, job, text, expect=0):
    (launch.folder / "new.csv").write_text(text)
    log = run(launch, "predict", job.out, "--data=new.csv", "--out=p.npy", expect=expect).log
    return log, None if expect else np.load(launch.folder / "p.npy").ravel().tolist()


def save_corners(folder, corners):
    """A folder for each name, with an image that has that corner lit."""
    for name, corner in corners.items():
        (folder / name).mkdir(parents=True)
        Image.fromarray(255 * np.eye(4, dtype=np.uint8)[corner].reshape(2, 2)).save(folder / name / "0.png")


def test_a_header_of_numbers_is_known_by_the_names_of_training(launch):
    job = train(launch, REGRESSION, "400,450,500,protein\n1,2,3,4\n2,1,0,3\n")
    _, expected = predict(launch, job, "1,2,3\n5,7,4\n")
    assert predict(launch, job, "400,450,500\n1,2,3\n5,7,4\n")[1] == expected
    assert predict(launch, job, "500,450,400\n3,2,1\n4,7,5\n")[1] == expected
    assert "has no column '450'" in predict(launch, job, "400,500,550\n1,2,3\n", expect=2)[0]


def test_folders_named_by_numbers_are_those_classes_of_a_model_without_names(launch):
    np.savez(launch.folder / "t.npz", data=np.eye(4, dtype=np.float32).reshape(4, 1, 2, 2), label=np.arange(4))
    save_corners(launch.folder / "numbers", {"1": 1, "3": 3})
    save_corners(launch.folder / "words", {"ant": 0, "bee": 1})
    flags = ["--image_shape=1,2,2", "--lr=2", "--num_epochs=10"]
    job = train(launch, CLASSIFIER, "t.npz", "--data_val=numbers", *flags)
    assert job.metrics[-1]["val_accuracy"] == 1
    run(launch, "pack", "numbers", "numbers.rec")
    for data in ("numbers", "numbers.rec"):
        figures = json.loads(run(launch, "eval", job.out, f"--data_val={data}", "--per_class").last_line)
        assert [(c["name"], c["recall"]) for c in figures["classes"]] == [("0", None), ("1", 1), ("2", None), ("3", 1)]
    assert "so 'ant' is taken for 0" in run(launch, "eval", job.out, "--data_val=words").log
    assert "'1' of numbers is taken for the label 1 by its name" in job.log
    (launch.folder / "numbers.classes").unlink()
    assert train(launch, CLASSIFIER, "numbers.rec", "--data_val=numbers", *flags).metrics[-1]["val_accuracy"] == 1
    named = train(launch, CLASSIFIER, "words", *flags)
    assert "so 0 is taken for 'ant'" in run(launch, "eval", named.out, "--data_val=t.npz").log


def test_a_regression_learns_numbers_and_never_the_order_of_words(launch):
    assert "the loss mse needs numbers" in train(launch, REGRESSION, "x,y\n1,low\n2,mid\n3,high\n", expect=2).last_line
    save_corners(launch.folder / "ages", {"9": 0, "23": 1, "40": 2})
    job = train(launch, REGRESSION, "ages", "--image_shape=1,2,2", "--lr=0.3", "--num_epochs=100")
    run(launch, "predict", job.out, "--data=ages", "--out=p.npy")
    assert np.load(launch.folder / "p.npy").ravel() == pytest.approx([23, 40, 9], abs=0.01)


def test_numbers_in_another_unit_or_with_another_decimal_mark(launch):
    flags = ["--standardize", "--csv_decimal=point"]
    job = train(launch, REGRESSION, 'sales,y\n"21,377",1\n"23,100",2\n"25,020",3\n', *flags)
    log, _ = predict(launch, job, 'day,sales\nMon,"22,000"\n')
    assert "read with training's --csv_decimal=point" in log
    assert "where training had" not in log
    assert "give --csv_decimal" in predict(launch, job, "day;sales\nMon;22.000\n", expect=2)[0]
    assert "'sales' has numbers of about 22, where training had 23165.7" in predict(launch, job, "sales\n22\n")[0]


@pytest.mark.parametrize(
    ("rows", "kept"),
    [
        ("a,1,10|b,2,20|Subtotal,3,30|c,4,40|d,5,50|Subtotal,9,90|Total,12,120", [1, 2, 4, 5]),
        ("a,1,10|b,2,20|Total,3,15|Average,1.5,15||Source: accounting", [1, 2]),
        ("x,1,5|y,3,11|East Total,4,16|z,5,7|w,2,6|West Total,7,13|Grand Total,11,29", [1, 3, 5, 2]),
        ("a,1,10|b,2,20|2026 total,3,30|c,4,40|All,7,70", [1, 2, 4]),
        ("a,1,10|b,3,30|Total,4,40|Average,2,20|Max,3,30", [1, 3]),
        ("Ann,1,10|Bob,3,30|Max,2,20|Source: a survey", [1, 3, 2]),
        ("BP,1,10|Shell,2,20|Total,7,50", [1, 2, 7]),
        ("Shell,2020,5|Total,2020,9|Shell,2021,6|Total,2021,4", [2020, 2020, 2021, 2021]),
        ("BP,0,1|Shell,0,2|Total,0,9", [0, 0, 0]),
        ("a,1,10|b,2,20|Average,1.7,2", [1, 2]),
        ("average,1,10|good,2,20|average,7,50", [1, 2, 7]),
        ("poor,1,10|good,3,30|average,2,20|good,4,40", [1, 3, 2, 4]),
    ],
)
def test_totals_are_known_by_their_numbers(tmp_path, rows, kept):
    (tmp_path / "t.csv").write_text("name,a,b\n" + rows.replace("|", "\n"))
    assert read_data(tmp_path, "t.csv", (2,))[:, 0].tolist() == kept


def test_subtotals_that_name_their_class_are_in_neither_part_of_a_split(launch):
    groups = [f"r,{kind},1\nr,{kind},2\nr,{kind},4\nr,{kind},5\nSubtotal,{kind},12\n" for kind in ("ant", "bee")]
    job = train(launch, CLASSIFIER, "id,kind,x\n" + "".join(groups), "--label_column=kind", "--val_split=0.5")
    assert (job.metrics[0]["samples"], job.metrics[0]["val_samples"]) == (4, 4)
    assert json.loads(run(launch, "eval", job.out, "--data_val=t.csv").last_line)["val_samples"] == 8


def test_a_class_called_average_is_no_total(launch):
    job = train(launch, CLASSIFIER, "kind,x\naverage,5\npoor,1\ngood,9\n", "--label_column=kind")
    (launch.folder / "v.csv").write_text("kind,x\npoor,1\ngood,3\naverage,2\n")
    assert json.loads(run(launch, "eval", job.out, "--data_val=v.csv").last_line)["val_samples"] == 3


@pytest.mark.parametrize(
    ("dates", "warning"),
    [
        ("7/18/2024 7/17/2024 7/16/2024", "runs from 7/18/2024 back to 7/17/2024 on line 3 and on 1 more line"),
        ("2024-01-01 2024-01-01 2024-01-02", "repeats a date on line 3"),
        ("20240130 20240131 20240201", "looks like dates as numbers such as"),
        ("2024-01-01 2024-01-03 2024-01-02 2024-01-04", "runs from 2024-01-03 back to 2024-01-02 on line 4"),
        ("1/6/24 1/7/24 1/8/24 1/19/24 1/20/24", "jumps from 1/8/24 to 1/19/24 on line 5,"),
        ("20240130 20240131 20240201 20240301", "jumps from 20240201 to 20240301"),
        ("2023-11 2023-12 2024-01 2024-03", "jumps from 2024-01 to 2024-03"),
        ("Nov-23 Dec-23 Jan-24 Apr-24", "jumps from Jan-24 to Apr-24"),
        ("2024-01-01T22:00 2024-01-01T23:00 2024-01-02T00:00 2024-01-02T02:00", "to 2024-01-02T02:00 on line 5"),
        ("30/1/2024 31/1/2024 1/2/2024", None),
        ("1/1/2024 1/2/2024 1/3/2024 1/4/2024", None),
        ("31.01.2023 28.02.2023 31.03.2023 30.04.2023", None),
        ("2024-01-03 2024-01-04 2024-01-05 2024-01-08 2024-01-09", None),  # Working days.
    ],
)
def test_dates_that_would_spoil_a_series(launch, dates, warning):
    text = "date,y\n" + "".join(f"{date},0.5\n" for date in dates.split())
    log = train(launch, REGRESSION, text, "--window=1", "--window_label=last", "--lr=0").log
    assert warning in log if warning else "but --window" not in log


def test_data_whose_scaling_has_changed_is_not_resumed(launch):
    rows = "x,y\n" + "".join(f"{i},{i % 7}\n" for i in range(200))
    job = train(launch, REGRESSION, rows, "--standardize")
    launch.resume(job, "--num_epochs=2").finish()
    (launch.folder / "t.csv").write_text(rows.replace("\n101,", "\n9999,"))
    assert "finds another mean or deviation" in launch.resume(job, "--num_epochs=3").finish(2).last_line


def test_a_row_that_is_taken_for_totals_is_warned_of(launch):
    log = train(launch, REGRESSION, "firm,x,y\nBP,1,10\nShell,2,20\nTotal,3,30\nEni,5,50\n").log
    assert "warning: line 4 of t.csv is left out, since it seems to hold totals" in log


def test_classes_that_mix_numbers_and_words_can_be_named(launch):
    table = "a,b,c,rooms\n" + "1,0,0,3+\n0,1,0,1\n0,0,1,2\n" * 4
    assert "name them all with --classes" in train(launch, CLASSIFIER, table, expect=2).last_line
    assert "one of --classes, found '3+'" in train(launch, CLASSIFIER, table, "--classes=1,2", expect=2).last_line
    assert "'1' twice" in train(launch, CLASSIFIER, table, "--classes=1,2,1", expect=2).last_line
    job = train(launch, CLASSIFIER, table, "--classes=3+, 2, 1", "--lr=2", "--num_epochs=10", "--val_split=0.25")
    run(launch, "predict", job.out, "--data=t.csv", "--out=p.csv")
    rows = (launch.folder / "p.csv").read_text().splitlines()[1:4]
    assert [row.split(",")[1] for row in rows] == ["'3+", "1", "2"]
    (launch.folder / "v.csv").write_text("a,b,c,rooms\n0,0,1,2\n0,1,0,1\n")
    assert json.loads(run(launch, "eval", job.out, "--data_val=v.csv").last_line)["val_accuracy"] == 1
    (launch.folder / "v.csv").write_text("a,b,c,rooms\n0,0,1,0\n0,1,0,1\n")
    assert "found '0'" in run(launch, "eval", job.out, "--data_val=v.csv", expect=2).last_line


def test_empty_labels_of_a_table_can_be_ignored(launch):
    model = REGRESSION.replace("mse", "mse ignore: nan")
    with_gaps = train(launch, model, "x,y\n1,2\n5,\n2,3\n6,NaN\n")
    assert with_gaps.metrics[0]["train_loss"] == pytest.approx(
        train(launch, model, "x,y\n1,2\n2,3\n").metrics[0]["train_loss"]
    )
    assert "found nothing" in train(launch, REGRESSION, "x,y\n1,2\n5,\n2,3\n", expect=2).last_line


def test_data_that_is_overwritten_under_a_job_stops_it_and_data_that_is_touched_does_not(launch):
    values = np.random.default_rng(0).normal(size=(2, 64, 3)).astype(np.float32)
    np.save(launch.folder / "x_train.npy", values[0])
    np.save(launch.folder / "y_train.npy", values[0, :, :1])
    (launch.folder / "net.model").write_text(REGRESSION)
    job = launch.start("--model=net.model", "--data_train=x_train.npy", "--batch_size=1", "--num_epochs=100000")
    job.reach(10)
    (launch.folder / "x_train.npy").touch()
    job.reach(job.step() + 1000)
    np.load(launch.folder / "x_train.npy", mmap_mode="r+")[:] = values[1]
    assert "x_train.npy has been overwritten since the job started" in job.finish(2).last_line


def test_a_class_that_training_never_sees_is_named(launch):
    save_corners(launch.folder / "all", {"ant": 0, "bee": 1})
    assert "has no training samples" in train(launch, CLASSIFIER, "all", "--image_shape=1,2,2", "--val_split=0.5").log
