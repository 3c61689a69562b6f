"""Hands NumPy arrays and torch tensors to the library, without a copy where they are float32 and contiguous."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep._library import UsageError

Array = Any  # A NumPy array, a torch tensor, or anything that NumPy makes an array of.


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_read(value: Array) -> NDArray[np.float32]:
    if is_tensor(value):
        if value.is_sparse or value.is_complex():
            raise UsageError("a tensor must be dense and real; push a table's rows with row_ids=")
        value = value.detach().float().cpu().numpy()
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        raise UsageError(f"an array must hold real numbers, not {array.dtype}")
    return np.require(array, np.float32, ["C", "A"])


def to_ids(value: Array) -> NDArray[np.int64]:
    array = np.asarray(value.cpu().numpy() if is_tensor(value) else value)
    if array.size > 0 and array.dtype.kind not in "iu":
        raise UsageError(f"row ids must be integers, not {array.dtype}")
    return np.require(array, np.int64, ["C", "A"])


@dataclass
class Output:
    """Where the library writes, and what then brings the values to the caller's array, if that is elsewhere."""

    array: NDArray[np.float32]
    deliver: Callable[[], object] | None = None


def to_write(out: Array) -> Output:
    if is_tensor(out):
        torch, target = sys.modules["torch"], out.detach()
        if target.device.type == "cpu" and target.dtype == torch.float32 and target.is_contiguous():
            return Output(target.numpy())
        staged = torch.empty(target.shape, dtype=torch.float32, pin_memory=target.is_cuda)
        return Output(staged.numpy(), lambda: target.copy_(staged))
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise UsageError("out must be a NumPy array that can be written, or a torch tensor")
    if out.dtype == np.float32 and out.flags.c_contiguous and out.flags.aligned:
        return Output(out)
    array = np.empty(out.shape, np.float32)
    return Output(array, lambda: np.copyto(out, array, casting="unsafe"))
