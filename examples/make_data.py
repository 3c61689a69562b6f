"""make_data.py EXAMPLE FOLDER: makes up an example's data, with nothing but the standard library."""

import gzip
import math
import random
import struct
import sys
import zipfile
import zlib
from pathlib import Path

Array = tuple[tuple[int, ...], list[float]]  # Shape and values.


def save_npz(path: Path, **arrays: Array) -> None:
    """As numpy.savez does."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, (shape, values) in arrays.items():
            header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}".ljust(117) + "\n"
            archive.writestr(
                f"{name}.npy", b"\x93NUMPY\1\0" + struct.pack(f"<H118s{len(values)}f", 118, header.encode(), *values)
            )


def convlstm(folder: Path) -> None:
    """A blob in noise. The label is its size."""
    for part, count in (("train", 300), ("val", 60)):
        sizes = [random.uniform(0.2, 1) for _ in range(count)]
        distances = [math.hypot(x - 6.5, y - 6.5) for _ in range(3) for y in range(14) for x in range(14)]
        values = [math.exp(-((d / (5 * size)) ** 2)) + random.gauss(0, 0.05) for size in sizes for d in distances]
        save_npz(folder / f"volumes-{part}.npz", data=((count, 1, 3, 14, 14), values), label=((count, 1), sizes))


def lstm(folder: Path) -> None:
    """Two waves and some noise."""
    for part, hours in (("train", range(2000)), ("val", range(2000, 2400))):
        rows = [
            f"day {t // 24} hour {t % 24},{math.sin(t / 2) + math.sin(t / 7) / 2 + random.gauss(0, 0.02):.4f}\n"
            for t in hours
        ]
        (folder / f"series-{part}.csv").write_text("time,level\n" + "".join(rows))


def noise_plus(offsets: list[float]) -> dict[str, Array]:
    """Labels that are the data plus each sample's offset, which only an initial state can know."""
    data = [random.gauss(0, 0.3) for _ in range(10 * len(offsets))]
    shape = (len(offsets), 10, 1)
    return {"data": (shape, data), "label": (shape, [value + offsets[i // 10] for i, value in enumerate(data)])}


def given_states(folder: Path) -> None:
    offsets = [random.uniform(-1, 1) for _ in range(1000)]
    states = ((1000, 3, 40), [offset for offset in offsets for _ in range(3 * 40)])
    save_npz(folder / "states.npz", **noise_plus(offsets), h0=states, c0=states)


def state_by_id(folder: Path) -> None:
    sensors = [float(random.randrange(20)) for _ in range(1000)]
    save_npz(folder / "sensors.npz", **noise_plus([math.sin(sensor) for sensor in sensors]), sensor=((1000,), sensors))


def grey_png(pixels: bytes, side: int) -> bytes:
    rows = b"".join(b"\0" + pixels[i : i + side] for i in range(0, len(pixels), side))
    chunks = [b"IHDR" + struct.pack(">II5B", side, side, 8, 0, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)


def resnet50(folder: Path) -> None:
    """Some of the Fashion-MNIST sample, as a folder for each class."""
    sample = Path(__file__).parent / "fashion-mnist"
    for part, source, count in (("train", "train", 64), ("val", "t10k", 32)):
        images = gzip.decompress((sample / f"{source}-images-idx3-ubyte.gz").read_bytes())[16:]
        labels = gzip.decompress((sample / f"{source}-labels-idx1-ubyte.gz").read_bytes())[8:]
        for label in range(10):
            (folder / part / str(label)).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            (folder / part / str(labels[i]) / f"{i}.png").write_bytes(grey_png(images[784 * i : 784 * (i + 1)], 28))


if __name__ == "__main__":
    random.seed(0)
    Path(sys.argv[2]).mkdir(exist_ok=True)
    {make.__name__: make for make in (convlstm, lstm, given_states, state_by_id, resnet50)}[sys.argv[1]](
        Path(sys.argv[2])
    )
