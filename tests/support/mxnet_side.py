"""Runs in MXNet's environment: mxnet_side.py FUNCTION, in a folder with its inputs."""

import sys
from pathlib import Path

import mxnet as mx
import numpy as np

MAGIC = 0xCED7230A


def write_rec():
    """An id that equals the magic makes the writer cut a record into frames."""
    writer = mx.recordio.MXIndexedRecordIO("theirs.idx", "theirs.rec", "w")
    for i, path in enumerate(sorted(Path("images").glob("*/*"))):
        header = mx.recordio.IRHeader(0, float(i), MAGIC * (i % 2), MAGIC * (i % 3 == 0))
        writer.write_idx(i, mx.recordio.pack(header, path.read_bytes()))
    writer.close()


def read_rec():
    reader = mx.recordio.MXIndexedRecordIO("ours.idx", "ours.rec", "r")
    ids = [mx.recordio.unpack(reader.read_idx(key))[0].id for key in reader.keys]
    batch = mx.io.ImageRecordIter(
        path_imgrec="ours.rec", data_shape=(3, 8, 8), batch_size=len(ids), label_width=2
    ).next()
    np.savez("read.npz", ids=ids, data=batch.data[0].asnumpy(), label=batch.label[0].asnumpy())


def resnet50_v2():
    """Saves random weights, and the logits that MXNet gives with them."""

    def normalised(x, name, relu=True):
        x = mx.sym.BatchNorm(x, name=name, eps=2e-5, fix_gamma=not relu)
        return mx.sym.relu(x) if relu else x

    def conv(x, name, channels, size, stride=1):
        return mx.sym.Convolution(
            x,
            name=name,
            num_filter=channels,
            kernel=(size,) * 2,
            stride=(stride,) * 2,
            pad=(size // 2,) * 2,
            no_bias=True,
        )

    x = normalised(conv(normalised(mx.sym.var("data"), "bn_data", relu=False), "conv0", 64, 7, 2), "bn0")
    x = mx.sym.Pooling(x, kernel=(3, 3), stride=(2, 2), pad=(1, 1), pool_type="max")
    for stage, units in enumerate([3, 4, 6, 3]):
        for unit in range(units):
            name, width, stride = f"stage{stage + 1}_unit{unit + 1}_", 64 << stage, 2 if stage and not unit else 1
            active = normalised(x, name + "bn1")
            y = conv(normalised(conv(active, name + "conv1", width, 1), name + "bn2"), name + "conv2", width, 3, stride)
            y = conv(normalised(y, name + "bn3"), name + "conv3", 4 * width, 1)
            x = y + (x if unit else conv(active, name + "sc", 4 * width, 1, stride))
    x = mx.sym.Pooling(normalised(x, "bn1"), global_pool=True, pool_type="avg")
    module = mx.mod.Module(mx.sym.FullyConnected(x, name="fc1", num_hidden=10), label_names=None)

    images, random = np.load("images.npz")["data"], np.random.default_rng(0)
    module.bind([("data", images.shape)], for_training=False)
    module.init_params(mx.init.Xavier(factor_type="in"))
    arguments, statistics = module.get_params()
    for name, value in {**arguments, **statistics}.items():
        if value.ndim == 1:
            value[:] = random.uniform(-0.2, 0.2, value.shape) + name.endswith(("gamma", "var"))
    module.set_params(arguments, statistics)
    module.save_checkpoint("resnet", 0)
    np.save("expected.npy", module.predict(mx.io.NDArrayIter(images, batch_size=len(images))).asnumpy())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
