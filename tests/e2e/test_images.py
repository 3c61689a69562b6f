"""Image folders, RecordIO and augmentation."""

import colorsys
import struct

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from support.jobs import LOCKSTEP, lockstep, not_under_sanitizers
from support.reading import RECORD_MAGIC, encoded, mean_label, mirror_flags, read_data, record

RAW = "--rgb_std=1"  # Leaves pixels at 0 to 255.


def picture(height, width, seed=0):
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def planes(image):
    return np.asarray(image.convert("RGB"), np.float32).transpose(2, 0, 1)


def test_odd_images_give_the_right_pixels(tmp_path):
    base = picture(20, 24)
    files = {
        "0 plain.jpg": encoded(base, format="JPEG"),
        "1 grey.jpg": encoded(base.convert("L"), format="JPEG"),
        "2 cmyk.jpg": encoded(Image.merge("CMYK", [*base.split(), base.convert("L")]), format="JPEG"),
        "3 progressive.jpeg": encoded(base, format="JPEG", progressive=True),
        "4 png.JPEG": encoded(base, format="PNG"),
        "5 palette.png": encoded(base.quantize(16), format="PNG"),
        "6 alpha.png": encoded(Image.merge("RGBA", [*base.split(), base.convert("L")]), format="PNG"),
        "7 one bit.png": encoded(base.convert("1"), format="PNG"),
        "8 no extension": encoded(base, format="JPEG") + b"trailing bytes",
        "9 dot.png": encoded(Image.new("RGB", (1, 1), (9, 99, 199)), format="PNG"),
    }
    (tmp_path / "images").mkdir()
    for name, content in {**files, "Thumbs.db": b"x", ".DS_Store": b"x", "._0 plain.jpg": b"x"}.items():
        (tmp_path / "images" / name).write_bytes(content)
    read = read_data(tmp_path, "images", (3, 20, 24), "--image_shape=3,20,24", RAW)
    for name, pixels in zip(files, read, strict=True):
        expected = np.broadcast_to(planes(Image.open(tmp_path / "images" / name)), pixels.shape)
        np.testing.assert_allclose(pixels, expected, atol=1.001 if "cmyk" in name else 1e-3, err_msg=name)
    grey = read_data(tmp_path, "images", (20, 24), "--image_shape=1,20,24")
    np.testing.assert_allclose(grey[4], np.asarray(base.convert("L")) / 255, atol=1.001 / 255)


@pytest.mark.parametrize(
    ("size", "flags", "scaled"),
    [((90, 60), [], (24, 16)), ((6, 12), [], (16, 32)), ((60, 90), ["--resize=20"], (20, 30))],
)
def test_images_are_resized_and_cropped_as_pillow_does_it(tmp_path, size, flags, scaled):
    image = picture(*size)
    (tmp_path / "a.rec").write_bytes(record(0, encoded(image, format="PNG")))
    (read,) = read_data(
        tmp_path, "a.rec", (3, 16, 16), "--image_shape=3,16,16", "--rgb_mean=10,20,30", "--rgb_std=1,2,4", *flags
    )
    top, left = ((side - 16) // 2 for side in scaled)
    for channel, (mean, deviation) in enumerate([(10, 1), (20, 2), (30, 4)]):
        resized = np.asarray(Image.fromarray(planes(image)[channel]).resize(scaled[::-1], Image.Resampling.BILINEAR))
        np.testing.assert_allclose(
            read[channel], (resized[top : top + 16, left : left + 16] - mean) / deviation, atol=1e-3
        )


def seen_in_training(launch, image, shape, *flags):
    """One step at a rate of 1 from zero weights leaves the weights equal to the one sample."""
    (launch.folder / "one.rec").write_bytes(record(1000, encoded(image, format="PNG")))
    job = [
        *mirror_flags(launch.folder, np.prod(shape)),
        "--data_train=one.rec",
        "--image_shape={},{},{}".format(*shape),
        RAW,
    ]
    return launch("-n", 1, *job, "--lr=1", "--num_epochs=1", *flags).weights["fc.weight"].reshape(shape)


def test_mirror_and_padded_crop(launch):
    image, outcomes = picture(8, 8), set()
    padded = np.pad(planes(image), ((0, 0), (2, 2), (2, 2)))
    for seed in range(8):
        seen = seen_in_training(
            launch, image, (3, 8, 8), "--random_crop=1", "--pad_size=2", "--random_mirror=1", f"--seed={seed}"
        )
        (outcome,) = (
            (y, x, step)
            for y in range(5)
            for x in range(5)
            for step in (1, -1)
            if np.array_equal(seen, padded[:, y : y + 8, x : x + 8][..., ::step])
        )
        outcomes.add(outcome)
    assert all(len({outcome[i] for outcome in outcomes}) > 1 for i in range(3))


def test_flags_that_are_most_likely_a_mistake_get_a_warning(launch):
    (launch.folder / "a.rec").write_bytes(record(0, encoded(picture(40, 40), format="JPEG")))
    job = ["-n", 1, "--data_train=a.rec", "--num_epochs=0"]
    log = launch(*job, "--rgb_mean=0.485", "--rgb_std=0.229", "--resize=20").log
    assert "warning: --rgb_mean and --rgb_std are for pixels of 0 to 255" in log
    assert "warning: --resize=20 is less than the crop" in log
    assert "warning" not in launch(*job, "--rgb_mean=124", "--rgb_std=58", "--resize=28").log


def geometry_seen(launch, *flags):
    """The matrix from the crop's coordinates to the image's, read off an image of ramps."""
    y, x = np.mgrid[:64, :64]
    ramps = Image.fromarray(np.stack([4 * x, 4 * y, 0 * x], 2).astype(np.uint8))
    seen = seen_in_training(launch, ramps, (3, 16, 16), "--resize=64", *flags)[:2] / 4
    return np.stack([seen[:, 8, 12] - seen[:, 8, 4], seen[:, 12, 8] - seen[:, 4, 8]], 1) / 8


@pytest.mark.parametrize("seed", ["--seed=1", "--seed=2"])
def test_scale_aspect_rotation_and_shear(launch, seed):
    np.testing.assert_allclose(geometry_seen(launch, seed), np.eye(2), atol=1e-4)
    scaled = geometry_seen(launch, seed, "--min_random_scale=1.5", "--max_random_scale=2")
    np.testing.assert_allclose(scaled, scaled[0, 0] * np.eye(2), atol=1e-3)
    assert 1 / 2 <= scaled[0, 0] <= 1 / 1.5
    stretched = geometry_seen(launch, seed, "--max_random_aspect_ratio=0.5")
    assert 0.01 < abs(stretched[1, 1] / stretched[0, 0] - 1) <= 0.52
    assert np.linalg.det(stretched) == pytest.approx(1, abs=0.05)
    turned = geometry_seen(launch, seed, "--max_random_rotate_angle=30")
    np.testing.assert_allclose(turned @ turned.T, np.eye(2), atol=1e-3)
    assert 0.01 < abs(turned[1, 0]) <= 0.5
    sheared = geometry_seen(launch, seed, "--max_random_shear_ratio=0.4")
    np.testing.assert_allclose(np.tril(sheared), np.eye(2), atol=1e-3)
    assert 0.01 < abs(sheared[0, 1]) <= 0.4
    cropped = geometry_seen(launch, seed, "--random_resized_crop=1")
    assert 0.08 <= np.linalg.det(cropped) / 16 < 1
    assert 0.74 <= cropped[0, 0] / cropped[1, 1] <= 1.34


@pytest.mark.parametrize(
    ("flag", "component", "limit"),
    [("--max_random_h=36", 0, 0.2), ("--max_random_l=51", 1, 0.2), ("--max_random_s=51", 2, 0.2)],
)
def test_hue_lightness_and_saturation(launch, flag, component, limit):
    colours = np.array([[[180, 90, 60], [70, 160, 90], [100, 80, 170], [170, 70, 120]]], np.uint8)
    seen = seen_in_training(launch, Image.fromarray(colours), (3, 1, 4), flag, "--seed=3")[:, 0].T
    shifts = np.array(
        [
            np.subtract(colorsys.rgb_to_hls(*b / 255), colorsys.rgb_to_hls(*a / 255))
            for a, b in zip(colours[0], seen, strict=True)
        ]
    )
    shifts = (shifts + 0.5) % 1 - 0.5
    assert 0.005 < abs(shifts[0, component]) <= limit
    np.testing.assert_allclose(shifts, np.tile(shifts[0, component] * np.eye(3)[component], (4, 1)), atol=1e-4)


@pytest.fixture
def records():
    """100 of them, the first 20 ten times larger."""
    images = [encoded(picture(28, 28, i), format="JPEG") for i in range(100)]
    return [record(i % 10, image + bytes(9 * len(image) * (i < 20))) for i, image in enumerate(images)]


def test_a_rec_without_an_idx_is_sharded_by_count(launch, records):
    (launch.folder / "a.rec").write_bytes(b"".join(records))
    job = launch("-n", 2, "--data_train=a.rec", "--batch_size=8", "--num_epochs=3")
    assert [(line["steps"], line["samples"]) for line in job.metrics] == [(7, 100)] * 3


@pytest.mark.parametrize("damage", ["cut", "magic", "length", "image"])
def test_damage_in_a_rec_is_named_at_start_up_and_skipping_is_counted(launch, records, damage):
    broken = 99 if damage == "cut" else 50
    offset, whole = len(b"".join(records[:broken])), records[broken]
    records[broken] = {
        "cut": whole[:100],
        "magic": b"\0" + whole[1:],
        "length": RECORD_MAGIC + struct.pack("<I", 2**28) + whole[8:],
        "image": record(0, b"GIF89a"),
    }[damage]
    (launch.folder / "a.rec").write_bytes(b"".join(records))
    assert f"a.rec: record {broken} at offset {offset}: " in launch.refused("--data_train=a.rec")
    job = launch("--data_train=a.rec", "--skip_damaged", "--num_epochs=1")
    assert "Skipped 1 damaged record" in job.log
    assert job.metrics[0]["samples"] == 99


def test_a_truncated_jpeg_is_never_filled_with_grey(launch, records):
    records[7] = record(0, encoded(picture(200, 200), format="JPEG")[:-900])
    (launch.folder / "a.rec").write_bytes(b"".join(records))
    error = launch("--data_train=a.rec", expect=2).last_line
    assert "record 7 at offset" in error
    assert "replace it, or give --skip_damaged" in error
    assert launch("--data_train=a.rec", "--skip_damaged", "--num_epochs=1").metrics[0]["samples"] == 99


def test_an_idx_gives_the_order_or_a_subset_and_a_stale_one_is_named(launch, records, tmp_path):
    (tmp_path / "a.rec").write_bytes(b"".join(records))
    offsets = np.cumsum([0, *map(len, records)])
    (tmp_path / "some.idx").write_bytes(f"9\t{offsets[9]}\r\n\r\n3\t{offsets[3]}\r\n".encode("utf-8-sig"))
    assert mean_label(tmp_path, "a.rec", 4, "--image_shape=1,2,2", "--data_val_idx=some.idx") == (2, 6)
    (tmp_path / "a.idx").write_text(f"0\t0\n1\t{offsets[1] + 4}\n")
    assert f"a.idx line 2: no record of a.rec starts at offset {offsets[1] + 4}" in launch.refused("--data_train=a.rec")
    (tmp_path / "a.idx").write_text("0\t0\n")
    assert "stale" in launch.refused("--data_train=a.rec")


def test_a_folder_and_what_pack_makes_of_it_train_alike(launch, tmp_path):
    for i in range(12):
        path = tmp_path / "train" / ["cat", "dog", "eel"][i % 3] / ("deeper" if i > 8 else "") / f"it's {i}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(30, 40, i).save(path)
    assert "2\teel\nPacked 12 images" in lockstep("pack", "train", "train.rec", cwd=tmp_path)
    assert launch("--data_train=train.rec").bits == launch("--data_train=train/").bits

    # Validation data that lacks a class keeps the others' numbers.
    (tmp_path / "val").mkdir()
    (tmp_path / "val" / "eel").symlink_to(tmp_path / "train" / "eel")
    (tmp_path / "net.model").write_text(
        'input { name: "data" } layer { flatten {} } layer { name: "fc" dense { units: 3 } }'
        " loss { type: cross_entropy } metric { type: accuracy }"
    )
    always_eel = {"fc.weight": np.zeros((3, 4), np.float32), "fc.bias": np.float32([0, 0, 1])}
    save_file(always_eel, tmp_path / "eel.safetensors")
    flags = ["--model=net.model", "--init_from=eel.safetensors", "--image_shape=1,2,2", "--lr=0", "--num_epochs=1"]
    flags += ["--data_train=train", "--data_val=val"]
    assert launch(*flags).metrics[0]["val_accuracy"] == 1
    (tmp_path / "val" / "fox").symlink_to(tmp_path / "train" / "eel")
    assert "the class 'fox', which the training data lacks" in launch.refused(*flags)


def test_pack_takes_a_list_and_leaves_the_old_file_if_it_fails(tmp_path):
    picture(5, 5).save(tmp_path / "a b.jpg")
    (tmp_path / "a.lst").write_bytes("7\t2.000000\ta b.jpg\r\n\r\n9\t5\ta b.jpg\r\n".encode("utf-8-sig"))
    lockstep("pack", "a.lst", "--out=a.rec", cwd=tmp_path)
    assert [line.split()[0] for line in (tmp_path / "a.idx").read_text().splitlines()] == ["7", "9"]
    (tmp_path / "a.lst").write_text("7\t2\ta b.jpg\n8\t2\tmissing.jpg\n")
    assert "cannot read missing.jpg" in lockstep("pack", "a.lst", "a.rec", cwd=tmp_path, expect=2)
    assert mean_label(tmp_path, "a.rec", 4, "--image_shape=1,2,2") == (2, 3.5)
    (tmp_path / "a.lst").write_text("7\t2\ta b.jpg\n8 2 b.jpg\n")
    assert "a.lst line 2: expected an index" in lockstep("pack", "a.lst", "a.rec", cwd=tmp_path, expect=2)


@not_under_sanitizers
def test_a_rec_larger_than_the_memory_allowed_is_read(launch, tmp_path):
    (tmp_path / "big.rec").write_bytes(record(1, encoded(picture(8, 8), format="JPEG") + bytes(50_000)) * 3000)
    command = [
        "prlimit",
        "--data=100000000",
        LOCKSTEP,
        "eval",
        *mirror_flags(tmp_path, 4),
        "--image_shape=1,2,2",
        "--data_val=big.rec",
        "--threads=1",
    ]
    assert '"val_samples": 3000' in launch.spawn(command).finish().log
