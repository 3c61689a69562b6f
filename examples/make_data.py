"""make_data.py EXAMPLE FOLDER: makes up an example's data, with nothing but the standard library."""

import datetime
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


def fashion(part: str) -> list[tuple[int, bytes]]:
    """The labels and the pixels of the Fashion-MNIST sample."""
    sample = Path(__file__).parent / "fashion-mnist"
    images = gzip.decompress((sample / f"{part}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((sample / f"{part}-labels-idx1-ubyte.gz").read_bytes())[8:]
    return [(label, images[784 * i : 784 * (i + 1)]) for i, label in enumerate(labels)]


def resnet50(folder: Path) -> None:
    """Some of the sample, as a folder for each class."""
    for part, source, count in (("train", "train", 64), ("val", "t10k", 32)):
        for label in range(10):
            (folder / part / str(label)).mkdir(parents=True, exist_ok=True)
        for i, (label, pixels) in enumerate(fashion(source)[:count]):
            (folder / part / str(label) / f"{i}.png").write_bytes(grey_png(pixels, 28))


def clothes(folder: Path) -> None:
    """Three classes of the sample in photos/, and other images of them in new/."""
    names = {1: "trouser", 7: "sneaker", 8: "bag"}
    for pattern, source, count in (("photos/{}/{}.png", "train", 1000), ("new/{}-{}.png", "t10k", 200)):
        for i, (label, pixels) in enumerate(fashion(source)[:count]):
            if label in names:
                path = folder / pattern.format(names[label], i)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(grey_png(pixels, 28))


def sales(folder: Path) -> None:
    """A weekly pattern, a yearly wave and some noise."""
    week = [-2000, -2500, -1500, 0, 2500, 4500, -1000]
    rows = []
    for day in range(3 * 365):
        value = 23_000 + week[day % 7] + 1500 * math.sin(day * math.tau / 365) + random.gauss(0, 400)
        rows.append(f"{datetime.date(2024, 1, 1) + datetime.timedelta(day)},{value:.0f}\n")
    (folder / "sales.csv").write_text("date,sales\n" + "".join(rows))


def unet(folder: Path) -> None:
    """A disc (class 1) or a square (class 2) in noise. Their edges are not labelled."""
    count, side = 200, 32
    data, labels = [], []
    for _ in range(count):
        kind, size = random.choice([1, 2]), random.uniform(4, 8)
        middle_x, middle_y = random.uniform(8, 24), random.uniform(8, 24)
        for x, y in ((x - middle_x, y - middle_y) for y in range(side) for x in range(side)):
            depth = size - (math.hypot(x, y) if kind == 1 else max(abs(x), abs(y)))
            data.append((depth > 0) + random.gauss(0, 0.1))
            labels.append(255.0 if abs(depth) < 0.5 else kind * (depth > 0))
    save_npz(folder / "shapes.npz", data=((count, 1, side, side), data), label=((count, side, side), labels))


if __name__ == "__main__":
    random.seed(0)
    Path(sys.argv[2]).mkdir(exist_ok=True)
    makers = (convlstm, lstm, given_states, state_by_id, resnet50, clothes, sales, unet)
    ({make.__name__: make for make in makers} | {"peephole": lstm})[sys.argv[1]](Path(sys.argv[2]))
