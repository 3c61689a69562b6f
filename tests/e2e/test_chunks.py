"""A job of many slices cuts its model finely, so that as many servers could share it."""

import re

import numpy as np
import pytest
from support.jobs import needs_python_package, script

MODEL = 'input { name: "data" } layer { name: "fc" dense { units: 800 } } loss { type: mse }'


def test_many_slices_give_more_chunks_and_the_same_bits_through_faults(launch):
    data = np.random.default_rng(0).normal(size=(120, 800)).astype(np.float32)
    np.savez(launch.folder / "t.npz", data=data, label=data)
    (launch.folder / "net.model").write_text(MODEL)
    flags = ["--model=net.model", "--data_train=t.npz", "--global_batch_size=60", "--lr=1", "--clip_norm=0.01"]
    flags += ["--threads=1", "--mom=0.9", "--num_epochs=20", "--checkpoint_steps=4"]
    few, many = launch("-n", 1, *flags), launch("-n", 1, *flags, "--slices=30")
    assert [re.search(r"in (\d+) chunks", job.log)[1] for job in (few, many)] == ["24", "60"]
    np.testing.assert_allclose(many.weights["fc.weight"], few.weights["fc.weight"], atol=1e-6)
    job = launch.start("-n", 2, "-s", 3, *flags, "--slices=30").reach(5)
    held = job.process_of("worker 0")
    held.suspend()  # So that the job is still there.
    job.process_of("scheduler").kill()
    job.wait_for("takes over")
    job.process_of("server 1").kill()
    held.resume()
    assert job.finish().bits == many.bits


@needs_python_package
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_script_with_many_slices_gets_the_gradient_of_one_process(launch, transport):
    text = """
        import torch, lockstep.torch
        torch.manual_seed(0)
        model, data = torch.nn.Linear(800, 800), torch.randn(60, 800)
        (expected,) = torch.autograd.grad(model(data).square().mean(), model.weight)
        job = lockstep.torch.Job(model, global_batch_size=60)
        for step in job.steps(torch.utils.data.TensorDataset(data)):
            for (x,) in step:
                step.backward(model(x).square().mean())
            torch.testing.assert_close(model.weight.grad, expected, atol=1e-8, rtol=1e-4)
            print("compared")
    """
    job = script(launch, text, "-n", 2, "-s", 3, "--slices=30", f"--transport={transport}")
    assert "in 60 chunks" in job.log
    assert "compared" in job.log
