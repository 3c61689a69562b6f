import signal

import pytest
import torch
from support.jobs import SANITIZER, Launcher
from support.oracle import save_images

# A shell's `&` and nohup ignore these, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def _same_weights_in_any_order():
    """With some starting weights, float32 and the oracle's float64 take different sides of a ReLU or a pooling."""
    torch.manual_seed(0)


@pytest.fixture
def launch(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    launcher.stop()


@pytest.fixture(scope="session")
def small_job(tmp_path_factory):
    """The flags of a short job with a short last step, and the bits that one worker gives for them."""
    folder = tmp_path_factory.mktemp("small")
    save_images(folder / "train.npz", 100)
    save_images(folder / "val.npz", 37, seed=1)
    flags = [f"--data_train={folder}/train.npz", f"--data_val={folder}/val.npz", "--global_batch_size=32"]
    flags += ["--slices=6", "--threads=1", "--num_epochs=2", "--lr=0.05", "--mom=0.9", "--wd=0.001"]
    launcher = Launcher(folder)
    yield flags, launcher("-n", 1, "-s", 1, *flags)
    launcher.stop()


@pytest.fixture(scope="session")
def long_job(tmp_path_factory):
    """The flags of a job that lasts a few seconds, with state of every kind, and its undisturbed run."""
    folder = tmp_path_factory.mktemp("long")
    save_images(folder / "train.npz", 1000)
    save_images(folder / "val.npz", 137, seed=1)
    (folder / "net.model").write_text(
        'input { name: "data" }\nlayer { conv { channels: 16 kernel: 3 } }\nlayer { batch_norm {} }\n'
        "layer { relu {} }\nlayer { dropout { rate: 0.1 } }\nlayer { flatten {} }\n"
        "layer { dense { units: 10 } }\n"
        "loss { type: cross_entropy }\nmetric { type: accuracy }\n"
    )
    flags = [f"--data_train={folder}/train.npz", f"--data_val={folder}/val.npz", f"--model={folder}/net.model"]
    flags += ["--global_batch_size=48", "--slices=4", "--threads=1", "--optimizer=adam", "--lr=0.001"]
    flags += [f"--num_epochs={8 if SANITIZER else 30}"]
    launcher = Launcher(folder)
    yield flags, launcher("-n", 1, "-s", 1, *flags)
    launcher.stop()
