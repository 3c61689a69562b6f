"""Reads a file of each large-scale format, and one ten times larger, and compares time and memory."""

import io
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

# It costs next to nothing beside the reading.
MODEL = (
    'input { name: "data" } layer { flatten {} } layer { name: "fc" dense { units: 1 bias: false } } loss { type: l1 }'
)
VALUES = 3 * 16 * 16
TIMEOUT_SECONDS = 600


def write_rec(path: Path, samples: int) -> None:
    image = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8)).save(image, "JPEG")
    payload = bytes(24) + image.getvalue()
    path.write_bytes((struct.pack("<II", 0xCED7230A, len(payload)) + payload + bytes(-len(payload) % 4)) * samples)


def write_npy(path: Path, samples: int) -> None:
    np.save(path, np.ones((samples, VALUES), np.float32))
    np.save(path.with_name(path.stem + "_label"), np.ones(samples))


def write_csv(path: Path, samples: int) -> None:
    path.write_text(("0.125," * VALUES + "1\n") * samples)


WRITERS: dict[str, tuple[Callable[[Path, int], None], int]] = {
    "rec": (write_rec, 4000),
    "npy": (write_npy, 40000),
    "csv": (write_csv, 4000),
}


def evaluate(tree: Path, path: Path) -> tuple[float, float]:
    """Returns seconds, and the most MiB that were in use besides mapped files."""
    flags = [
        "--model=reader.model",
        "--init_from=zeros.safetensors",
        "--image_shape=3,16,16",
        "--device=cpu",
        "--threads=1",
    ]
    start, peak_kib = time.perf_counter(), 0
    command = [str(tree.resolve() / "bin" / "lockstep"), "eval", *flags, f"--data_val={path}"]
    with subprocess.Popen(command, cwd=path.parent, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while process.poll() is None:
            if time.perf_counter() - start > TIMEOUT_SECONDS:
                process.kill()
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak_kib = max(peak_kib, int(status.partition("RssAnon:")[2].partition("kB")[0] or 0))
            time.sleep(0.002)
        if process.returncode != 0:
            raise RuntimeError(f"reading {path.name} failed: {process.communicate()[1].decode()}")
    return time.perf_counter() - start, peak_kib / 1024


def print_table(tree: Path) -> None:
    print("| Format | File, MB | Seconds | MiB besides mapped files |\n|---|---|---|---|")
    for name, (write, samples) in WRITERS.items():
        figures = []
        for count in (samples, 10 * samples):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / f"samples.{name}"
                write(path, count)
                (path.parent / "reader.model").write_text(MODEL)
                save_file({"fc.weight": np.zeros((1, VALUES), np.float32)}, path.parent / "zeros.safetensors")
                figures.append((path.stat().st_size / 1e6, *min(evaluate(tree, path) for _ in range(3))))
        cells = [
            f"{small:.{digits}f}, {large:.{digits}f}" for small, large, digits in zip(*figures, (0, 2, 1), strict=True)
        ]
        print(f"| `.{name}` | {' | '.join(cells)} |")
