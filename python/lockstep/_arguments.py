"""Turns the kvstore's numbers and texts into what the library takes, or says which one is wrong."""

import contextlib
import operator
import os
import reprlib
from typing import Any

from lockstep._library import UsageError


def _wrong(name: str, wanted: str, value: object) -> UsageError:
    return UsageError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise _wrong(name, "an integer", value) from None


def real(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # The last is from a tensor of several values.
        raise _wrong(name, "a number", value) from None


def truth(name: str, value: Any) -> bool:
    try:
        return bool(value)
    except (ValueError, RuntimeError):
        raise _wrong(name, "a single value", value) from None


def pair(name: str, value: Any) -> tuple[Any, Any]:
    try:
        first, second = value
    except (TypeError, ValueError):
        raise _wrong(name, "a pair", value) from None
    return first, second


def priority(value: Any) -> int:
    """ctypes would wrap one that is too large for an int."""
    return max(-(2**31), min(whole("priority", value), 2**31 - 1))


def text(name: str, value: object) -> bytes:
    if not isinstance(value, str) or "\0" in value:
        raise _wrong(name, "a string without NUL", value)
    try:
        return value.encode()
    except UnicodeEncodeError:
        raise _wrong(name, "valid Unicode", value) from None


def path(value: Any) -> bytes:
    with contextlib.suppress(TypeError, UnicodeEncodeError):
        if b"\0" not in (encoded := os.fsencode(value)):
            return encoded
    raise _wrong("path", "a file's name", value)
