"""IDX, .npy, .npz and CSV, as people have them."""

import gzip
import struct

import numpy as np
import pytest
from support.jobs import LOCKSTEP, not_under_sanitizers
from support.reading import mean_label, mirror_flags, read_data

VALUES = np.arange(4 * 2 * 3).reshape(4, 2, 3) * 5


def idx(array, code):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize(
    ("code", "dtype"), [(0x08, "u1"), (0x09, "i1"), (0x0B, ">i2"), (0x0C, ">i4"), (0x0D, ">f4"), (0x0E, ">f8")]
)
def test_idx_of_every_type_plain_or_in_gzip(tmp_path, code, dtype):
    content = idx(VALUES.astype(dtype), code)
    (tmp_path / "plain").write_bytes(content)
    (tmp_path / "packed").write_bytes(gzip.compress(content[:20]) + gzip.compress(content[20:]))
    expected = VALUES.astype(np.float32) / np.float32(255 if code == 0x08 else 1)
    for name in ("plain", "packed"):
        np.testing.assert_array_equal(read_data(tmp_path, name, (2, 3)), expected)


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8", ">i8", "<u2", "i1", "?"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npy_of_every_type_and_order(tmp_path, dtype, order):
    array = np.asarray(VALUES, dtype, order)
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array(file, array, version=(1 + len(dtype) % 3, 0))
    np.testing.assert_array_equal(read_data(tmp_path, "a.npy", (2, 3)), array)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_with_other_things_in_it(tmp_path, save):
    save(tmp_path / "a.npz", notes=np.array([{"a": 1}]), data=VALUES, label=[1, 2, 3, 6])
    np.testing.assert_array_equal(read_data(tmp_path, "a.npz", (2, 3)), VALUES)
    assert mean_label(tmp_path, "a.npz", 6) == (4, 3)


@pytest.mark.parametrize(
    ("data", "label"),
    [
        ("x_train", "y_train"),
        ("X", "y"),
        ("train_data", "train_labels"),
        ("data", "label"),
        ("val-images", "val-labels"),
        ("text", "text_label"),
    ],
)
def test_labels_are_found_by_the_usual_name(tmp_path, data, label):
    np.save(tmp_path / data, VALUES)
    np.save(tmp_path / label, [1, 2, 3, 6])
    np.save(tmp_path / "other", [1, 1, 1, 1])
    assert mean_label(tmp_path, f"{data}.npy", 6) == (4, 3)
    assert mean_label(tmp_path, f"{data}.npy", 6, "--label_val=other.npy") == (4, 1)


def test_a_csv_of_pixels_takes_its_shape_from_the_flag(launch, tmp_path):
    random = np.random.default_rng(0)
    images, labels = random.integers(9, size=(12, 784)) / 8, random.integers(10, size=12)
    np.savez(tmp_path / "a.npz", data=images.reshape(12, 28, 28), label=labels)
    lines = ["Digits;;", "", ";".join(["label", *(f"p{i}" for i in range(784))])]
    lines += [
        ";".join(map(str, [label, *image])).replace(".", ",") for label, image in zip(labels, images, strict=True)
    ]
    (tmp_path / "a.csv").write_bytes("\r\n".join([*lines, ";;;"]).encode("utf-8-sig"))
    jobs = launch("--data_train=a.csv", "--image_shape=1,28,28"), launch("--data_train=a.npz")
    np.testing.assert_equal(*(job.weights for job in jobs))


def test_a_csvs_columns_go_by_their_names(launch, tmp_path):
    (tmp_path / "0.csv").write_text("a,b,y\n1.5,2,3\n4,5,60\n")
    (tmp_path / "1.csv").write_text("y,b,a\n3,2,1.5\n60,5,4\n")
    flags = [*mirror_flags(tmp_path, 2), "--num_epochs=1", "--lr=0.1"]
    losses = {launch(*flags, "--data_train=0.csv", f"--data_val={i}.csv").metrics[0]["val_loss"] for i in (0, 1)}
    assert len(losses) == 1
    assert "named y/b/a" in launch.refused(*flags, "--data_train={rank}.csv")


def test_damaged_files(launch, tmp_path):
    def refusal(name, content=None):
        if content is not None:
            (tmp_path / name).write_bytes(content)
        line = launch.refused(f"--data_train={name}")
        assert name in line
        return line

    images = idx(np.random.default_rng(0).integers(256, size=(9, 28, 28), dtype="u1"), 8)
    assert "such as t-labels-idx1-ubyte" in refusal("t-images-idx3-ubyte", images)
    (tmp_path / "t-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(np.zeros(8, "u1"), 8)))
    assert "data has 9 samples, but label has 8" in refusal("t-images-idx3-ubyte")
    assert "truncated: expected 7056 bytes" in refusal("t-images-idx3-ubyte", images[:-1])
    assert "truncated" in refusal("t-images-idx3-ubyte.gz", gzip.compress(images)[:-99])
    # All of the data is there, but not its checksum.
    many = idx(np.zeros((900, 28, 28), "u1"), 8)
    assert "truncated: its compressed data ends" in refusal("t-images-idx3-ubyte.gz", gzip.compress(many)[:-8])
    assert "past the limit" in refusal("huge", struct.pack(">HBB3I", 0, 8, 3, *[2**32 - 1] * 3))
    assert "is empty" in refusal("empty.npz", b"")
    assert "no format" in refusal("page.npz", b"<html>Not found</html>")
    np.savez(tmp_path / "a.npz", images=np.zeros((9, 28, 28)), label=np.zeros(9))
    assert "needs the array 'data', but the file has images, label" in refusal("a.npz")
    assert "truncated" in refusal("cut.npz", (tmp_path / "a.npz").read_bytes()[:-99])
    np.save(tmp_path / "a.npy", np.zeros((9, 28, 28)))
    assert "truncated" in refusal("cut.npy", (tmp_path / "a.npy").read_bytes()[:-1])
    np.save(tmp_path / "ragged.npy", np.array([[1], [1, 2]], dtype=object))
    assert "Python objects" in refusal("ragged.npy")
    np.savez(tmp_path / "hot.npz", data=np.zeros((9, 28, 28)), label=np.eye(10)[:9])
    assert "not one-hot rows" in launch.refused("--data_train=hot.npz")


@not_under_sanitizers
@pytest.mark.parametrize("name", ["big.npy", "big.csv"])
def test_a_file_larger_than_the_memory_allowed_is_read(launch, tmp_path, name):
    # Mapped files do not count against this limit.
    limit, rows = 100_000_000, 30_000
    if name == "big.npy":
        np.lib.format.open_memmap(tmp_path / name, "w+", np.float32, (rows, 1000)).flush()
        np.save(tmp_path / "big_label.npy", np.ones(rows))
    else:
        (tmp_path / name).write_text(("0.5," * 1000 + "1\n") * rows)
    command = [
        "prlimit",
        f"--data={limit}",
        LOCKSTEP,
        "eval",
        *mirror_flags(tmp_path, 1000),
        f"--data_val={name}",
        "--threads=1",
    ]
    assert (tmp_path / name).stat().st_size > limit
    assert f'"val_samples": {rows}, "val_loss": 1' in launch.spawn(command).finish().log
