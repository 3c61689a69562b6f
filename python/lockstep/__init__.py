"""Lockstep's kvstore, for NumPy arrays and torch tensors. `lockstep.torch` trains whole models."""

import importlib
import os
from types import ModuleType

from lockstep._library import Error, UsageError
from lockstep.kvstore import Handle, KVStore, create

__all__ = ["Error", "Handle", "KVStore", "UsageError", "create", "local_rank"]


def local_rank() -> int:
    """This worker's number among those of its host, for picking a GPU."""
    return int(os.environ.get("LOCKSTEP_LOCAL_RANK", "0"))


def __getattr__(name: str) -> ModuleType:
    # So that `import lockstep` is enough for `lockstep.torch`, and still does not import torch.
    if name == "torch":
        return importlib.import_module("lockstep.torch")
    raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
