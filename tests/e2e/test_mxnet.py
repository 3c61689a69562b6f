"""Files that real MXNet 1.9.1 writes and reads."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import oracle
from support.jobs import ROOT, lockstep
from support.reading import mean_label, read_data
from support.system import run


@pytest.fixture(scope="module")
def mxnet():
    prefix = Path(
        run("bash", "-c", "source tools/env/environments.sh && environment mxnet tools/env/mxnet.yml", cwd=ROOT).strip()
    )
    variables = {**os.environ, "LD_LIBRARY_PATH": str(prefix / "lib")}
    return lambda function, folder: run(
        prefix / "bin" / "python", "-I", ROOT / "tests/support/mxnet_side.py", function, cwd=folder, env=variables
    )


@pytest.fixture
def images(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)
    (tmp_path / "images" / "class").mkdir(parents=True)
    for i, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / "images" / "class" / f"{i}.png")
    return pixels.transpose(0, 3, 1, 2)


def test_lockstep_reads_mxnets_rec(mxnet, images, tmp_path):
    mxnet("write_rec", tmp_path)
    for _ in ("with the .idx", "without it"):
        np.testing.assert_array_equal(
            read_data(tmp_path, "theirs.rec", (3, 8, 8), "--image_shape=3,8,8", "--rgb_std=1"), images
        )
        assert mean_label(tmp_path, "theirs.rec", 4, "--image_shape=1,2,2") == (6, 2.5)
        (tmp_path / "theirs.idx").unlink(missing_ok=True)


def test_mxnet_reads_what_pack_writes(mxnet, images, tmp_path):
    ids = [5, 0xCED7230A, 7, 0xCED7230ACED7230A, 9, 10]
    (tmp_path / "a.lst").write_text("".join(f"{key}\t{i}\t0.5\tclass/{i}.png\n" for i, key in enumerate(ids)))
    lockstep("pack", "a.lst", "ours.rec", "--root=images", cwd=tmp_path)
    mxnet("read_rec", tmp_path)
    read = np.load(tmp_path / "read.npz")
    np.testing.assert_array_equal(read["ids"], ids)
    np.testing.assert_array_equal(read["data"], images)
    np.testing.assert_array_equal(read["label"], [[i, 0.5] for i in range(6)])


def test_resnet50_v2_gives_mxnets_logits_from_its_params(mxnet, tmp_path):
    oracle.save_images(tmp_path / "images.npz", 2, shape=(3, 70, 64))
    mxnet("resnet50_v2", tmp_path)
    model = ["--network=resnet", "--num-layers=50", "--num-classes=10", "--init_from=resnet-0000.params"]
    lockstep("predict", *model, "--data=images.npz", "--out=logits.npy", cwd=tmp_path)
    expected = np.load(tmp_path / "expected.npy")
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), expected, rtol=0, atol=1e-5 * np.abs(expected).max())
