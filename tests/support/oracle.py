"""What one PyTorch process computes, for Lockstep's results to be held against."""

import copy

import numpy as np
import torch
from safetensors.torch import save_file

torch.set_num_threads(2)


def save_start(model, path):
    save_file({name: value.contiguous() for name, value in model.state_dict().items()}, path)
    return f"--init_from={path}"


def save_images(path, count, seed=0, shape=(1, 28, 28), classes=10):
    random = np.random.default_rng(seed)
    arrays = {"data": random.random((count, *shape), dtype=np.float32), "label": random.integers(classes, size=count)}
    np.savez(path, **arrays)
    return arrays


def as_double(array):
    tensor = torch.as_tensor(array)
    return tensor.double() if tensor.is_floating_point() else tensor


def train(model, optimizer, loss_of, inputs, labels, batch, epochs=1, slices=1, before_step=None):
    """Trains in the file's order and in double, and returns each epoch's mean loss.

    Each slice is normalised by itself, and the running statistics move once a step.
    """
    model.double().train()
    inputs, labels = [as_double(array) for array in inputs], as_double(labels)
    losses = []
    for epoch in range(epochs):
        total = 0.0
        for first in range(0, len(labels), batch):
            rows = torch.arange(first, min(first + batch, len(labels)))
            optimizer.zero_grad()
            start = copy.deepcopy(dict(model.named_buffers()))
            moved = {name: torch.zeros_like(value) for name, value in start.items() if value.is_floating_point()}
            for part in filter(len, torch.tensor_split(rows, slices)):
                model.load_state_dict(start, strict=False)
                loss = loss_of(model(*[array[part] for array in inputs]), labels[part])
                (loss * len(part) / len(rows)).backward()
                total += loss.item() * len(part)
                for name in moved:
                    moved[name] += model.get_buffer(name) * len(part) / len(rows)
            model.load_state_dict(moved, strict=False)
            if before_step:
                before_step(epoch)
            optimizer.step()
        losses.append(total / len(labels))
    return losses


def assert_same_weights(weights, model, tolerance=1e-5):
    expected = model.state_dict()
    assert weights.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(
            weights[name], value.numpy(), rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=name
        )
