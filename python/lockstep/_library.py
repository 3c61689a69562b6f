"""Loads liblockstep.so, and turns its statuses into exceptions. ctypes releases the GIL during each call."""

import atexit
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_BAD_INPUT, _INTERRUPTED = 2, 3


class Error(RuntimeError):
    """The job has failed, or a call could not be carried out."""


class UsageError(Error, ValueError):
    """The call was wrong."""


class OptimizerSettings(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        *(
            (name, ctypes.c_double)
            for name in ("lr", "momentum", "weight_decay", "beta1", "beta2", "epsilon", "clip_gradient", "rescale_grad")
        ),
    ]


def tree() -> Path:
    """The installed programs: inside a wheel's package, or around the package of a tree or a checkout."""
    package = Path(__file__).resolve().parent
    for folder in (package / "tree", package.parent.parent.parent, package.parent.parent / "build" / "tree"):
        if (folder / "lib" / "liblockstep.so").exists():
            return folder
    raise Error(f"liblockstep.so is not beside {package}; install the wheel that `tools/dev wheel` makes")


_interruptions: list[BaseException] = []


def _watch_signals() -> Iterator[int]:
    # Python runs a signal's handler when it next runs any code. A function would get the handler's exception
    # before it had entered its `try`, but a generator resumes inside one.
    while True:
        try:
            while True:
                yield 0
        except GeneratorExit:
            return
        except BaseException as error:
            _interruptions[:] = [error]
        yield 1


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(tree() / "lib" / "liblockstep.so"))
    loaded.lockstep_last_error.restype = loaded.lockstep_type.restype = ctypes.c_char_p
    loaded.lockstep_default_optimizer.restype = OptimizerSettings
    watcher = _watch_signals()
    next(watcher)
    # The library must not outlive its callback.
    loaded.interrupt_check = ctypes.CFUNCTYPE(ctypes.c_int)(watcher.__next__)  # type: ignore[attr-defined]
    loaded.lockstep_set_interrupt_check(loaded.interrupt_check)
    return loaded


# p: pointer, s: string, i: int, l: int64, u: uint64, d: double
_TYPES = {
    "p": ctypes.c_void_p,
    "s": ctypes.c_char_p,
    "i": ctypes.c_int,
    "l": ctypes.c_int64,
    "u": ctypes.c_uint64,
    "d": ctypes.c_double,
}


def function(name: str, arguments: str) -> Callable[..., None]:
    """The C function lockstep_`name`, which raises where that returns a failure."""

    @functools.cache
    def load() -> Any:
        loaded = getattr(library(), f"lockstep_{name}")
        loaded.argtypes = [_TYPES[letter] for letter in arguments]
        return loaded

    def call(*values: object) -> None:
        status = load()(*values)
        if status == _INTERRUPTED:
            raise _interruptions.pop()
        if status != 0:
            raise (UsageError if status == _BAD_INPUT else Error)(
                library().lockstep_last_error().decode(errors="replace")
            )

    return call


def at_clean_exit(action: Callable[[], None]) -> None:
    """Runs `action` when this process, and not a fork of it, ends other than by an uncaught exception."""
    pid = os.getpid()

    def run() -> None:
        if os.getpid() != pid or hasattr(sys, "last_value"):
            return
        try:
            action()
        except Error as error:
            print(f"error: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)

    atexit.register(run)
