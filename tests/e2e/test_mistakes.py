"""Bad flags and files get exit status 2 and one sentence with the cause."""

import numpy as np
import pytest
from models import LeNet
from safetensors.numpy import save_file
from support import oracle
from support.jobs import ENDLESS, lockstep


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--bacth_size=8", "did you mean --batch_size?"),
        ("--epochs 3", "did you mean --num_epochs?"),
        ("--lr=fast", "--lr must be a number, not 'fast'"),
        ("--lr=nan", "finite"),
        ("--lr", "--lr needs a value"),
        ("--batch_size=0", "at least 1"),
        ("--batch_size=8 --global_batch_size=8", "not both"),
        ("--optimizer=rmsprop", "sgd, nag, adam, adamw"),
        ("--optimizer=adam --mom=0.9", "--beta1"),
        ("--lr_step_epochs=a,b", "whole numbers"),
        ("-n 0", "number of workers"),
        ("-n 2 -s 0", "number of servers"),
        ("-n 99999999999", "whole number"),
        ("--model=lenett", "did you mean 'lenet'?"),
        ("--dropout=0.5", "means nothing to the model lenet"),
        ("--network=vgg", "--model"),
        ("--data_train=missing.npz", "cannot read missing.npz"),
        ("--data_train=", "--data_train is empty"),
        ("--init_from=missing", "cannot read missing"),
        ("--flagfile=missing", "cannot read missing"),
        ("--json", "does not apply to this command"),
        ("--label_column=x", "is for a CSV file"),
        ("--random_resized_crop --pad_size=8", "--random_resized_crop or --pad_size, not both"),
        ("--dtype=float16", "float32"),
        ("--model-prefix=x", "--out"),
        ("--load-epoch=3", "--init_from"),
        ("--test-io=1", "lockstep status"),
        ("--gc-type=2bits", "did you mean '2bit'"),
        ("--kv-store=dist_asink", "dist_async"),
        ("--launcher=yarn", "local, ssh, mpi or slurm"),
        ("--launcher=ssh", "needs a hosts file"),
        ("--sync-dst-dir=/tmp/x", "-H FILE"),
        ("--env=NO_SUCH_VARIABLE", "not set"),
        ("-n 1 no-such-program", "there is no program 'no-such-program'"),
    ],
)
def test_flags(launch, flags, words):
    assert words in launch.refused(*flags.split())


def test_a_flag_file_as_people_save_it(launch, small_job, tmp_path):
    flags, alone = small_job
    lines = ["# my job", "", *[f"  {flag.replace('=', ' ', 1).replace('_', '-', 1)}  # why" for flag in flags]]
    (tmp_path / "job.flags").write_bytes("\r\n".join(lines).encode("utf-16"))
    assert launch("--flagfile=job.flags").bits == alone.bits
    (tmp_path / "bad.flags").write_text("--lr=0.1\n--moom=0.9\n")
    assert "bad.flags line 2: unknown flag --moom; did you mean --mom?" in launch.refused("--flagfile=bad.flags")
    (tmp_path / "loop.flags").write_text("--flagfile=loop.flags\n")
    assert "include itself" in launch.refused("--flagfile=loop.flags")


def test_a_shape_that_does_not_fit(launch, tmp_path):
    oracle.save_images(tmp_path / "wide.npz", 4, shape=(3, 32, 32))
    assert "expected shape [1, 28, 28], found [3, 32, 32]" in launch.refused("--data_train=wide.npz")
    oracle.save_images(tmp_path / "good.npz", 4)
    assert "found [3, 32, 32]" in launch.refused("--data_train=good.npz", "--data_val=wide.npz")


@pytest.mark.parametrize("label", [10, -1, 2.5, np.nan])
@pytest.mark.parametrize("flag", ["--data_train", "--data_val"])
def test_a_label_out_of_range(launch, tmp_path, flag, label):
    arrays = oracle.save_images(tmp_path / "good.npz", 50)
    labels = arrays["label"].astype(float)
    labels[37] = label
    np.savez(tmp_path / "bad.npz", data=arrays["data"], label=labels)
    assert f"bad.npz: sample 37 has the label {label}" in launch.refused("--data_train=good.npz", f"{flag}=bad.npz")


def test_weights_that_do_not_fit(launch, tmp_path):
    good = {name: value.numpy() for name, value in LeNet().state_dict().items()}

    def refusal(weights):
        save_file(weights, tmp_path / "w.safetensors")
        return launch.refused("--init_from=w.safetensors")

    assert "expected shape [6, 1, 3, 3], found [6, 1, 5, 5]" in refusal(good | {"conv1.weight": np.zeros((6, 1, 5, 5))})
    assert "fc.bias is not in the file" in refusal({name: value for name, value in good.items() if name != "fc.bias"})
    assert "'conv4.bias'" in refusal(good | {"conv4.bias": np.zeros(3)})
    assert "not finite" in refusal(good | {"fc.bias": np.full(10, np.inf)})
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "w.safetensors").read_bytes()[:-9])
    assert "truncated" in launch.refused("--init_from=cut.safetensors")


def test_an_out_that_holds_another_run(launch, small_job):
    done = small_job[1]
    before = {path: path.read_bytes() for path in done.out.rglob("*") if path.is_file()}
    assert "holds another run" in launch.refused(f"--out={done.out}")
    assert before == {path: path.read_bytes() for path in done.out.rglob("*") if path.is_file()}
    running = launch.start("-n", 1, "sh", "-c", "echo up; sleep 600").wait_for("up")
    assert "under way" in launch.refused(f"--out={running.out}")


def test_an_out_can_be_used_again_after_a_mistake(launch, tmp_path):
    launch.refused("--out=again", "--data_train=missing.npz")
    launch("--out=again", "--num_epochs=0")
    assert (tmp_path / "again" / "model.safetensors").exists()


def test_a_loss_that_is_not_finite_stops_the_job(launch, tmp_path):
    arrays = oracle.save_images(tmp_path / "inf.npz", 64)
    arrays["data"][16 * 2 + 11, 0, 3, 3] = np.inf
    np.savez(tmp_path / "inf.npz", **arrays)
    job = launch("--data_train=inf.npz", "--shuffle=false", "--batch_size=8", expect=1)
    assert "in step 2, worker 1 computed a" in job.last_line
    assert not (job.out / "model.safetensors").exists()
    assert "lower --lr" in launch(*ENDLESS, "--lr=1e6", expect=1).last_line


def test_users_text_stays_text_in_the_log(launch):
    assert r"a\nb\x1b[31m%s" in launch.refused("--data_train=a\nb\x1b[31m%s")


@pytest.mark.parametrize("flag", ["--gpus=0", "--fast_math"])
def test_a_flag_for_gpus_on_the_cpu_is_named_alone(launch, flag):
    assert f"error: {flag.partition('=')[0]} does not go with --device=cpu" in launch.refused("--device=cpu", flag)


def test_help():
    assert "lockstep status" in lockstep("--help")
    assert "--global_batch_size" in lockstep("launch", "--help")
    for command in ("predict", "pack"):
        assert "The run's folder" not in lockstep(command, "--help")
    assert "did you mean 'launch'" in lockstep("lanch", expect=2)
