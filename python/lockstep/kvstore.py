"""Push and pull, as MXNet's kvstore has them. docs/api.md is the reference."""

import ctypes
import math
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep import _arguments, _arrays
from lockstep._arrays import Array
from lockstep._library import UsageError, at_clean_exit, function, library

Key = str | int
Keys = Key | Sequence[Key]

_create = function("create", "sp")
_leave = function("leave", "p")
_init = function("init", "pspip")
_check_init = function("check_init", "pspi")
_check_rows = function("check_rows", "pspll")
_init_rows = function("init_rows", "pslldu")
_set_optimizer = function("set_optimizer", "pp")
_set_learning_rate = function("set_learning_rate", "pd")
_set_compression = function("set_compression", "psd")
_pushpull_list = function("pushpull_list", "plppppip")
_push_rows = function("push_rows", "psplplip")
_pull_rows = function("pull_rows", "psplplip")
_buffer = function("buffer", "pspp")
_wait = function("wait", "pl")
_test = function("test", "plp")
_wait_all = function("wait_all", "p")
_barrier = function("barrier", "p")
_save = function("save", "ps")
_load = function("load", "ps")

_KEY_TYPES = (str, int, np.integer)
_SETTING_ALIASES = {"learning_rate": "lr", "mom": "momentum", "wd": "weight_decay", "eps": "epsilon"}


def _name(key: Key) -> bytes:
    if not isinstance(key, _KEY_TYPES):
        raise UsageError(f"a key must be a string or an integer, not {key!r}")
    return _arguments.text("a key", str(key))


def _listed(keys: Keys, each: Any) -> Sequence[Any]:
    """One key goes with one array, and a list of keys with a list of arrays."""
    if not isinstance(keys, list | tuple):
        return [each]
    if not isinstance(each, list | tuple) or len(each) != len(keys):
        raise UsageError(f"a list of {len(keys)} keys needs a list of as many arrays, as its value and as its out")
    return each


def _check_shape(key: Key, shape: tuple[int, ...], array: NDArray[np.float32]) -> None:
    if array.shape != shape:
        raise UsageError(f"the key {str(key)!r} has the shape {shape}, but the array has {array.shape}")


def _words(numbers: Sequence[int]) -> bytes:
    """A C array of pointers or sizes."""
    return struct.pack(f"{len(numbers)}q", *numbers)


@dataclass(frozen=True, slots=True)
class _Declared:
    name: bytes
    name_address: int
    shape: tuple[int, ...]
    size: int


class _KeyList:
    """Declared keys, as the library takes them."""

    def __init__(self, given: Sequence[Key], declared: list[_Declared]) -> None:
        self.given, self.declared = list(given), declared
        self.shapes = [key.shape for key in declared]
        self.names = _words([key.name_address for key in declared])
        self.counts = _words([key.size for key in declared])

    def addresses(self, arrays: list[NDArray[np.float32]]) -> bytes:
        if [each.shape for each in arrays] != self.shapes:
            for key, array in zip(self.declared, arrays, strict=True):
                _check_shape(key.name.decode(), key.shape, array)
        return _words(_arrays.addresses(arrays))


class Handle:
    """Calls that are under way. Their `out` arrays are complete when `wait` has returned."""

    def __init__(self, store: "KVStore", numbers: list[int]) -> None:
        self._store, self._numbers = store, numbers

    def wait(self) -> None:
        for number in self._numbers:
            _wait(self._store._pointer, number)
            self._store._deliver(number)

    def done(self) -> bool:
        is_done = ctypes.c_int(1)
        for number in self._numbers:
            _test(self._store._pointer, number, ctypes.byref(is_done))
            if not is_done:
                return False
            self._store._deliver(number)
        return True


class KVStore:
    """A worker's connection to the servers. `create` makes one."""

    def __init__(self, name: str | None = None) -> None:
        self._pointer = ctypes.c_void_p()
        _create(_arguments.text("the store's name", name or ""), ctypes.byref(self._pointer))
        self.rank: int = library().lockstep_rank(self._pointer)
        self.num_workers: int = library().lockstep_num_workers(self._pointer)
        self.num_servers: int = library().lockstep_num_servers(self._pointer)
        self.type: str = library().lockstep_type(self._pointer).decode()
        self._declared: dict[str, _Declared] = {}
        self._outputs: dict[int, _arrays.Output] = {}  # The library may write to these at any call.
        self._last_list = _KeyList([], [])  # Programs give the same long list in every step.
        self._is_open = True
        at_clean_exit(self.close)

    def init(self, key: Keys, value: Array) -> None:
        """Every worker initialises every key that it uses. Rank 0's value wins."""
        self._init(_listed(key, key), _arrays.all_to_read(_listed(key, value)))

    def broadcast(self, key: Keys, value: Array, out: Array = None, priority: int = 0) -> Array:
        """Initialises the key, and gives every worker rank 0's value."""
        keys, arrays = _listed(key, key), _arrays.all_to_read(_listed(key, value))
        priority = _arguments.priority(priority)
        if out is not None:
            for each, values, target in zip(keys, arrays, _arrays.to_write(_listed(key, out)).arrays, strict=True):
                _check_shape(each, values.shape, target)
        self._init(keys, arrays)
        return self.pull(key, out, priority)

    def init_rows(self, key: Key, shape: tuple[int, int], std: float | None = None, seed: int | None = None) -> None:
        """Makes a row-sparse table on the servers: zeros, or with `std` or `seed` normal values."""
        sizes = tuple(_arguments.whole("a table's size", size) for size in _arguments.pair("a table's shape", shape))
        if not all(0 < size < 2**63 for size in sizes):
            raise UsageError(f"a table's shape must be (rows, width), not {shape}")
        deviation = float(seed is not None) if std is None else _arguments.real("std", std)
        _init_rows(
            self._pointer,
            _name(key),
            *sizes,
            deviation,
            _arguments.whole("seed", seed) if _arguments.truth("seed", seed) else 0,
        )
        self._declare(key, sizes)

    def set_optimizer(self, name: str, **settings: Any) -> None:
        """From now on a push is a gradient. Without an optimizer, a pull gives the sum of the round's pushes."""
        if not isinstance(name, str):
            raise UsageError("name the optimizer, as in set_optimizer('sgd', lr=0.1)")
        is_nag = _arguments.truth("nesterov", settings.pop("nesterov", False)) and name.lower() == "sgd"
        encoded = b"nag" if is_nag else _arguments.text("an optimizer's name", name)
        chosen = library().lockstep_default_optimizer(encoded)
        if "betas" in settings:
            settings["beta1"], settings["beta2"] = _arguments.pair("betas", settings.pop("betas"))
        known = [field for field, _ in chosen._fields_[1:]]
        for setting, value in settings.items():
            if _SETTING_ALIASES.get(setting, setting) not in known:
                raise UsageError(f"an optimizer has no setting {setting!r}; it has {', '.join(known)}")
            setattr(chosen, _SETTING_ALIASES.get(setting, setting), _arguments.real(setting, value))
        _set_optimizer(self._pointer, ctypes.byref(chosen))

    def set_learning_rate(self, lr: float) -> None:
        _set_learning_rate(self._pointer, _arguments.real("lr", lr))

    def set_gradient_compression(self, compression: str | Mapping[str, Any], threshold: float = 0.5) -> None:
        """Takes "none", "fp16", "bf16" or "2bit", or MXNet's {"type": "2bit", "threshold": 0.5}."""
        if not isinstance(compression, str) and hasattr(compression, "get"):
            threshold = compression.get("threshold", threshold)
            compression = str(compression.get("type"))
        kind = _arguments.text("the type of compression", compression)
        _set_compression(self._pointer, kind, _arguments.real("threshold", threshold))

    def push(self, key: Keys, value: Array, priority: int = 0, *, row_ids: Array = None) -> Handle:
        """Returns once `value` has been read. The handle is done when the round is."""
        if row_ids is None:
            return self._transfer(key, _listed(key, value), None, priority)
        ids, arrays = _arrays.to_ids(row_ids), _arrays.all_to_read(_listed(key, value))
        calls = [self._rows(each, ids, values) for each, values in zip(_listed(key, key), arrays, strict=True)]
        return Handle(self, [self._start(_push_rows, None, arguments, priority) for arguments in calls])

    def pull(self, key: Keys, out: Array = None, priority: int = 0) -> Array:
        """The value after this worker's last push. Returns `out`, or a new NumPy array without one."""
        out = self._new(key) if out is None else out
        self.pull_async(key, out, priority).wait()
        return out

    def pull_async(self, key: Keys, out: Array, priority: int = 0) -> Handle:
        return self._transfer(key, None, _listed(key, out), priority)

    def pushpull(self, key: Keys, value: Array, out: Array = None, priority: int = 0) -> Array:
        """Both in one message. Without `out` the result replaces `value`, as in MXNet."""
        self.pushpull_async(key, value, out, priority).wait()
        return value if out is None else out

    def pushpull_async(self, key: Keys, value: Array, out: Array = None, priority: int = 0) -> Handle:
        return self._transfer(key, _listed(key, value), _listed(key, value if out is None else out), priority)

    def row_sparse_pull(self, key: Key, out: Array = None, priority: int = 0, *, row_ids: Array) -> Array:
        """The rows of a table, in the order asked: [len(row_ids), width]."""
        if out is None and not isinstance(key, list | tuple):
            out = np.empty((*_arrays.to_ids(row_ids).shape, *self._find(key).shape[1:]), np.float32)
        self.row_sparse_pull_async(key, out, priority, row_ids=row_ids).wait()
        return out

    def row_sparse_pull_async(self, key: Key, out: Array, priority: int = 0, *, row_ids: Array) -> Handle:
        if isinstance(key, list | tuple):
            raise UsageError("rows are pulled from one table at a time, not from a list")
        ids, output = _arrays.to_ids(row_ids), _arrays.to_write([out])
        return Handle(self, [self._start(_pull_rows, output, self._rows(key, ids, output.arrays[0]), priority)])

    def buffer(self, key: Key) -> NDArray[np.float32]:
        """The key's own array for pushes, once the last push is done. Pushing it copies nothing."""
        values, count = ctypes.POINTER(ctypes.c_float)(), ctypes.c_int64()
        _buffer(self._pointer, _name(key), ctypes.byref(values), ctypes.byref(count))
        return np.ctypeslib.as_array(values, (count.value,)).reshape(self._find(key).shape)

    def wait_all(self) -> None:
        _wait_all(self._pointer)
        self._deliver_all()

    def barrier(self) -> None:
        """Waits for every worker that has not exited. Until then rounds go on without this one."""
        _barrier(self._pointer)
        self._deliver_all()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes this worker's keys, with the optimizer's state, as safetensors. One worker calls it."""
        _save(self._pointer, _arguments.path(path))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Every worker calls it, after `init`. Only the lowest rank needs the file."""
        _load(self._pointer, _arguments.path(path))
        self._deliver_all()

    def close(self) -> None:
        """Leaves the job's rounds. A program's exit does that by itself."""
        if self._is_open:
            self._is_open = False
            _leave(self._pointer)
            self._deliver_all()

    def _init(self, keys: Sequence[Key], arrays: list[NDArray[np.float32]]) -> None:
        names = set()
        for key, values in zip(keys, arrays, strict=True):
            _check_init(self._pointer, _name(key), _words(values.shape), values.ndim)
            if str(key) in names:
                raise UsageError(f"the key {str(key)!r} is in the list twice")
            names.add(str(key))
        for key, values in zip(keys, arrays, strict=True):
            _init(self._pointer, _name(key), _words(values.shape), values.ndim, values.ctypes.data)
            self._declare(key, values.shape)

    def _rows(self, key: Key, ids: NDArray[np.int64], array: NDArray[np.float32]) -> tuple[object, ...]:
        """The checked arguments for a push or a pull of rows."""
        _check_rows(self._pointer, _name(key), ids.ctypes.data, ids.size, array.size)
        shape = (ids.size, self._find(key).shape[1])
        if array.shape == shape[::-1] != shape and min(shape) > 1 and array.shape[:1] != ids.shape[:1]:
            raise UsageError(f"these rows of the table {str(key)!r} have the shape {shape}, not {array.shape}")
        return _name(key), ids.ctypes.data, ids.size, array.ctypes.data, array.size

    def _declare(self, key: Key, shape: tuple[int, ...]) -> None:
        name = _name(key)
        self._declared[str(key)] = _Declared(name, np.frombuffer(name, np.uint8).ctypes.data, shape, math.prod(shape))

    def _find(self, key: Key) -> _Declared:
        found = self._declared.get(str(key)) if isinstance(key, _KEY_TYPES) else None
        if found is None:
            raise UsageError(f"the key {_name(key).decode()!r} has not been initialised")
        return found

    def _find_all(self, keys: Sequence[Key]) -> _KeyList:
        may_keep = len(keys) > 1 and set(map(type, keys)) <= {str, int}  # True and 1.0 equal 1, but are not that key.
        if may_keep and (last := self._last_list).given == list(keys):
            return last
        found = _KeyList(keys, list(map(self._find, keys)))
        if may_keep:
            self._last_list = found
        return found

    def _new(self, key: Any) -> Array:
        if isinstance(key, list | tuple):
            return [self._new(each) for each in key]
        return np.empty(self._find(key).shape, np.float32)

    def _transfer(
        self, keys: Keys, values: Sequence[Array] | None, outs: Sequence[Array] | None, priority: int
    ) -> Handle:
        """Pushes `values` and pulls into `outs`, in one call for all keys."""
        read = None if values is None else _arrays.all_to_read(values)
        output = None if outs is None else _arrays.to_write(outs)
        found = self._find_all(_listed(keys, keys))
        sources = None if read is None else found.addresses(read)
        targets = None if output is None else found.addresses(output.arrays)
        arguments = (len(found.declared), found.names, sources, targets, found.counts)
        return Handle(self, [self._start(_pushpull_list, output, arguments, priority)])

    def _start(
        self, call: Callable[..., None], output: _arrays.Output | None, arguments: Sequence[object], priority: int
    ) -> int:
        number = ctypes.c_int64()
        try:
            call(self._pointer, *arguments, _arguments.priority(priority), ctypes.byref(number))
        except BaseException:
            if output is not None:  # An interrupted list may write to some of its arrays, and never to the others.
                output.deliveries.clear()
            raise
        finally:
            if output is not None and number.value != 0:
                self._outputs[number.value] = output
        return number.value

    def _deliver(self, number: int) -> None:
        for delivery in self._outputs.pop(number, _arrays.Output()).deliveries:
            delivery()

    def _deliver_all(self) -> None:
        for number in list(self._outputs):
            self._deliver(number)


def create(name: str | None = None) -> KVStore:
    """Joins the job as "dist_sync" or "dist_async", or runs alone as "local".

    Without a name it is the launch's --kv_store, and "local" outside a launch.
    """
    return KVStore(name)
