"""Shows what Lockstep reads from a file, through a model that passes its input on."""

import io
import json
import struct

import numpy as np
from safetensors.numpy import save_file

from support.jobs import lockstep

# The weights are for the loss to have something to train. The outputs are the data as it arrives.
MIRROR = """
input { name: "data" }
layer { flatten {} }
layer { name: "fc" dense { units: 1 bias: false } }
output: "data"
loss { type: l1 input: "fc" }
"""
RECORD_MAGIC = struct.pack("<I", 0xCED7230A)


def mirror_flags(folder, values):
    (folder / "mirror.model").write_text(MIRROR)
    save_file({"fc.weight": np.zeros((1, values), np.float32)}, folder / "zeros.safetensors")
    return ["--model=mirror.model", "--init_from=zeros.safetensors"]


def read_data(folder, path, shape, *flags):
    """The samples, each of `shape`."""
    lockstep("predict", *mirror_flags(folder, np.prod(shape)), f"--data={path}", "--out=read.npy", *flags, cwd=folder)
    return np.load(folder / "read.npy").reshape(-1, *shape)


def mean_label(folder, path, values, *flags):
    figures = json.loads(lockstep("eval", *mirror_flags(folder, values), f"--data_val={path}", *flags, cwd=folder))
    return figures["val_samples"], figures["val_loss"]


def encoded(image, **options):
    file = io.BytesIO()
    image.save(file, **options)
    return file.getvalue()


def record(label, image):
    payload = struct.pack("<IfQQ", 0, label, 0, 0) + image
    return RECORD_MAGIC + struct.pack("<I", len(payload)) + payload + bytes(-len(payload) % 4)
