"""Hands NumPy arrays and torch tensors to the library, without a copy where they are float32 and contiguous."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep._library import Error, UsageError

Array = Any  # A NumPy array, a torch tensor, or anything that NumPy makes an array of.
_FLOAT32 = np.dtype(np.float32)
_NO_BYTES = ctypes.c_char * 0


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _are_ready(values: Sequence[Array]) -> bool:
    """Lists have thousands of arrays, so this runs no Python code for each."""
    return (
        set(map(type, values)) == {np.ndarray}
        and set(map(attrgetter("dtype"), values)) == {_FLOAT32}
        and all(map(attrgetter("flags.carray"), values))
    )


def addresses(arrays: Sequence[NDArray[Any]]) -> list[int]:
    """The first way is quicker. It refuses arrays that may only be read."""
    try:
        return list(map(ctypes.addressof, map(_NO_BYTES.from_buffer, arrays)))
    except TypeError:
        return [array.ctypes.data for array in arrays]


def all_to_read(values: Sequence[Array]) -> list[NDArray[np.float32]]:
    return list(values) if _are_ready(values) else _converted(values, to_read)


def _converted(arrays: Sequence[Array], convert: Callable[[Array], NDArray[np.float32]]) -> list[NDArray[np.float32]]:
    done = []
    for place, array in enumerate(arrays):
        try:
            done.append(convert(array))
        except UsageError as error:
            raise UsageError(f"entry {place} of the list: {error}" if len(arrays) > 1 else str(error)) from None
    return done


def _check_plain(tensor: Any) -> None:
    if tensor.layout != sys.modules["torch"].strided or tensor.is_nested:
        raise UsageError("a tensor must be dense; a table's rows go with row_ids=")
    if tensor.is_meta or tensor.is_quantized:
        raise UsageError("a tensor must hold its values, which one on the meta device or a quantized one does not")


def _as_array(value: Array) -> NDArray[Any]:
    if is_tensor(value):
        _check_plain(value)
        if value.is_complex():
            raise UsageError(f"a tensor must hold real numbers, not {value.dtype}")
        return np.asarray((value.detach().float() if value.is_floating_point() else value).numpy(force=True))
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:  # The last is from tensors in a list.
        raise UsageError(f"this {type(value).__name__} makes no array: {error}") from None


def to_read(value: Array) -> NDArray[np.float32]:
    array = _as_array(value)
    if array.dtype.kind not in "fiub":
        raise UsageError(f"an array must hold real numbers, not {array.dtype}")
    return np.require(array, np.float32, ["C", "A"])


def to_ids(value: Array) -> NDArray[np.int64]:
    array = _as_array(value)
    if array.size > 0 and array.dtype.kind not in "iu":
        raise UsageError(f"row ids must be integers, not {array.dtype}")
    return np.require(array, np.int64, ["C", "A"])


@dataclass
class Output:
    """Where the library writes, and what then brings the values to those of the caller's arrays that are elsewhere."""

    arrays: list[NDArray[np.float32]] = field(default_factory=list)
    deliveries: list[Callable[[], object]] = field(default_factory=list)


def to_write(outs: Sequence[Array]) -> Output:
    output = Output()
    output.arrays = list(outs) if _are_ready(outs) else _converted(outs, lambda out: _stand_in(out, output.deliveries))
    return output


def _check_fit(values: NDArray[np.float32], whole: NDArray[Any]) -> None:
    changed = values[values != whole]
    if changed.size > 0:
        raise Error(f"the round is done, but out holds {whole.dtype}, which {changed[0]:g} does not fit; use floats")


def _check_apart(shape: Sequence[int], strides: Sequence[int]) -> None:
    if 0 not in shape and any(size > 1 and stride == 0 for size, stride in zip(shape, strides, strict=True)):
        raise UsageError("out is expanded or broadcast, so its values share memory; give a copy of it")


def _stand_in(out: Array, deliveries: list[Callable[[], object]]) -> NDArray[np.float32]:
    if is_tensor(out):
        _check_plain(out)
        torch, target = sys.modules["torch"], out.detach()
        if target.is_cpu and target.dtype == torch.float32 and target.is_contiguous() and not target.is_neg():
            return target.numpy()
        _check_apart(target.shape, target.stride())
        staged = torch.empty(target.shape, dtype=torch.float32, pin_memory=target.is_cuda)
        if not (target.is_floating_point() or target.is_complex()):
            deliveries.append(lambda: _check_fit(staged.numpy(), staged.to(target.dtype).numpy()))
        copy = torch.inference_mode()(target.copy_) if target.is_inference() else target.copy_
        deliveries.append(lambda: copy(staged))
        return staged.numpy()
    if not isinstance(out, np.ndarray) or not out.flags.writeable or out.dtype.kind not in "fiubcO":
        raise UsageError("out must be a NumPy array of numbers that can be written, or a torch tensor")
    if out.dtype == np.float32 and out.flags.carray:
        return out
    _check_apart(out.shape, out.strides)
    array = np.empty(out.shape, np.float32)
    if out.dtype.kind in "iub":
        deliveries.append(lambda: _check_fit(array, array.astype(out.dtype)))
    deliveries.append(lambda: np.copyto(out, array, casting="unsafe"))
    return array
