"""Labels, spreadsheets, images and flags as people really have them."""

import re

import numpy as np
import pytest
from PIL import Image
from support.jobs import LOCKSTEP, lockstep
from support.reading import encoded, mean_label, mirror_flags, read_data

CLASSIFIER = 'input { name: "data" } layer { name: "fc" dense { units: 4 } } loss { type: cross_entropy }'


def train_on(launch, text, *flags, **options):
    (launch.folder / "net.model").write_text(CLASSIFIER)
    (launch.folder / "t.csv").write_text(text)
    return launch("-n", 1, "--model=net.model", "--data_train=t.csv", "--num_epochs=1", *flags, **options)


def test_classes_are_counted_and_near_twins_are_named(launch):
    log = train_on(launch, "x,kind\n1,shade\n2,SHADE\n3,shade\n4,caf\u00e9\n5,cafe\u0301\n").log
    assert "Classes (samples): 'SHADE' (1), 'cafe\u0301' (1), 'caf\u00e9' (1), 'shade' (2)\n" in log
    assert "warning: 'SHADE' and 'shade' count as two classes" in log
    assert "warning: 'cafe\u0301' and 'caf\u00e9' count as two classes" in log
    log = train_on(launch, "x,kind\n1,sun\n2,shade\n").log
    assert "'shade' (1), 'sun' (1); the model has 4" in log
    assert "two classes" not in log


def test_labels_that_count_from_1_get_a_hint(launch):
    assert "seem to count from 1" in train_on(launch, "x,y\n1,1\n2,4\n", expect=2).last_line
    assert "seem to count" not in train_on(launch, "x,y\n1,0\n2,4\n", expect=2).last_line


@pytest.mark.parametrize(
    ("header", "footer", "extra"),
    [
        ("day,a,b", ",45,4500", 0),
        ("day,a,b", ",,4500", 0),
        ("day,a,b", "Total,45,4500\nAverage,5,500", 0),
        ("day,a,b", "d10,45,4500", 1),
        ("day,a,b", ",45,4400", 1),
        ("day,2024,2025", "", 0),
    ],
)
def test_totals_and_a_header_of_years_are_no_samples(tmp_path, header, footer, extra):
    (tmp_path / "t.csv").write_text("\n".join([header, *(f"d{i},{i},{100 * i}" for i in range(1, 10)), footer]))
    found = read_data(tmp_path, "t.csv", (2,))
    assert len(found) == 9 + extra
    assert found[:9, 0].tolist() == list(range(1, 10))


def test_amounts_with_a_currencys_sign_are_warned_of(launch):
    assert "has amounts such as '$1,591.29'" in train_on(launch, 'x,price,y\n1,"$1,591.29",0\n').log


def test_an_accountants_negative_numbers(tmp_path):
    (tmp_path / "t.csv").write_text('a,b\n(0.5),"(1,200.25)"\n3,(4%)\n')
    np.testing.assert_allclose(read_data(tmp_path, "t.csv", (2,)), [[-0.5, -1200.25], [3, -0.04]])


@pytest.mark.parametrize(("name", "step", "is_warned"), [("Date", -9, True), ("when", 7, True), ("sales", -9, False)])
def test_dates_as_serial_numbers_are_warned_of(launch, name, step, is_warned):
    text = f"{name},x,y\n" + "".join(f"{45_000 + step * row},1,0\n" for row in range(12))
    assert (f"'{name}' of t.csv looks like dates" in train_on(launch, text).log) == is_warned
    assert "looks like dates" not in train_on(launch, text, "--feature_columns=x").log


def test_a_series_with_the_newest_row_first_is_warned_of(launch):
    flags = ["-n", 1, "--model=lstm", "--data_train=t.csv", "--window=3", "--num_epochs=1"]
    for days, is_warned in ((range(10, 20), False), (range(19, 9, -1), True)):
        (launch.folder / "t.csv").write_text("day,y\n" + "".join(f"2026-01-{day},0.5\n" for day in days))
        assert ("runs from 2026-01-19 back to 2026-01-18" in launch(*flags).log) == is_warned


def test_a_header_in_windows_1252_is_named_and_a_decomposed_one_is_found(tmp_path):
    (tmp_path / "t.csv").write_bytes("Größe,x\n3,1\n5,1\n".encode("cp1252"))
    flags = [*mirror_flags(tmp_path, 1), "--data_val=t.csv", "--label_column=Größe"]
    assert "probably Windows-1252" in lockstep("eval", *flags, cwd=tmp_path, expect=2)
    assert mean_label(tmp_path, "t.csv", 1, "--label_column=0") == (2, 4)
    (tmp_path / "t.csv").write_text("BMI,Gro\u0308ße,x\nfit,3,1\nfit,5,1\n")
    assert mean_label(tmp_path, "t.csv", 1, "--label_column=Größe") == (2, 4)


def test_a_png_of_16_bits_keeps_its_depth(tmp_path):
    levels = np.arange(128, dtype=np.uint16).reshape(8, 16)
    Image.fromarray(levels).save(tmp_path / "deep.png")
    for channels in (1, 3):
        found = read_data(tmp_path, "deep.png", (channels, 8, 16), f"--image_shape={channels},8,16")
        np.testing.assert_allclose(found[0] * 65535, [levels] * channels, atol=1e-3)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *[(mode, {"format": "BMP"}) for mode in ("1", "L", "P", "RGB", "RGBA")],
        ("RGB", {"format": "WEBP", "quality": 80}),
        ("RGBA", {"format": "WEBP", "lossless": True}),
    ],
)
def test_webp_and_bmp_give_pillows_pixels_and_truncation_is_found(tmp_path, mode, options):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 13, 3), dtype=np.uint8)).convert(mode)
    path = tmp_path / "photos" / f"a.{options['format'].lower()}"
    path.parent.mkdir()
    path.write_bytes(whole := encoded(image, **options))
    expected = np.asarray(Image.open(path).convert("RGB")).transpose(2, 0, 1)
    np.testing.assert_allclose(
        read_data(tmp_path, "photos", (3, 9, 13), "--image_shape=3,9,13")[0] * 255, expected, atol=1e-3
    )
    path.write_bytes(whole[:-20])
    flags = [*mirror_flags(tmp_path, 3 * 9 * 13), "--image_shape=3,9,13", "--data=photos", "--out=p.npy"]
    assert "truncated" in lockstep("predict", *flags, cwd=tmp_path, expect=2)


@pytest.mark.parametrize("data", ["photos", "photos/a.avif"])
def test_an_avif_is_named(tmp_path, data):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/a.avif").write_bytes(b"\0\0\0\x1cftypavif\0\0\0\0avifmif1miaf")
    flags = [*mirror_flags(tmp_path, 3), "--image_shape=3,1,1", f"--data={data}", "--out=p.npy"]
    assert "a.avif: expected a JPEG, PNG, WebP or BMP image, found an AVIF" in lockstep(
        "predict", *flags, cwd=tmp_path, expect=2
    )


def test_a_heic_among_other_images_is_left_out_with_a_warning(launch):
    (launch.folder / "photos/a").mkdir(parents=True)
    (launch.folder / "photos/a/1.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(12))
    Image.new("L", (28, 28)).save(launch.folder / "photos/a/2.png")
    job = launch("-n", 1, "--data_train=photos", "--num_epochs=1")
    assert re.search("warning: .*1.heic: .* found a HEIC; such files are left out", job.log)
    packed = launch.spawn([LOCKSTEP, "pack", "photos", "photos.rec"]).finish()
    assert re.search("warning: .*1.heic: .* found a HEIC; such files are left out", packed.log)


def test_a_line_past_the_limit_is_read_only_once(launch):
    """Its time follows from the bytes that are read, which a shell counts for its children."""
    (launch.folder / "t.csv").write_text("1," * 35_000_000)
    program = launch.spawn(
        [
            "sh",
            "-c",
            '"$0" "$@"; cat /proc/$$/io',
            LOCKSTEP,
            "eval",
            *mirror_flags(launch.folder, 1),
            "--data_val=t.csv",
        ]
    )
    assert "line 1 is longer than the limit" in program.finish().log
    assert int(re.search(r"rchar: (\d+)", program.log)[1]) < 2.5 * 70e6


def test_the_log_says_where_mxnets_defaults_differ(launch):
    flags = ["-n", 1, "--network", "resnet", "--benchmark", "--num_epochs=0"]
    assert "to train as they do, give --mom=0.9 --wd=0.0001 --batch_size=128\n" in launch(*flags).log
    assert "MXNet" not in launch(*flags, "--mom=0", "--wd=0", "--batch-size=8").log


@pytest.mark.parametrize(
    ("flag", "replacement"),
    [
        ("--initializer=xavier", "--init_from"),
        ("--warmup-strategy=linear", "--warmup_epochs"),
        ("--loss=ce", "the model file"),
        ("--min-random-aspect-ratio=0.75", "--max_random_aspect_ratio"),
    ],
)
def test_mxnets_other_flags_name_their_replacements(launch, flag, replacement):
    assert replacement in launch.refused(flag)
