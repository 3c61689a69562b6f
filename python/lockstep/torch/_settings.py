"""Reads a torch optimizer and its rate scheduler as what the servers are to do in each step."""

import ctypes
from typing import Any, Literal

import torch
from torch.optim import lr_scheduler

from lockstep._library import OptimizerSettings, UsageError

Interval = Literal["epoch", "step"]

_NAMES: dict[type, str] = {torch.optim.SGD: "sgd", torch.optim.Adam: "adam", torch.optim.AdamW: "adamw"}
_REFUSED = ("amsgrad", "maximize", "dampening", "lr_decay", "initial_accumulator_value")


class Schedule:
    """The optimizer's settings by epoch or by step. It remembers them, since a job may go back."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        scheduler: lr_scheduler.LRScheduler | None,
        interval: Interval | None,
        has_tables: bool,
    ) -> None:
        names = _NAMES | ({torch.optim.Adagrad: "adagrad"} if has_tables else {})
        if type(optimizer) not in names:
            raise UsageError(
                f"the servers cannot run the optimizer {type(optimizer).__name__}; "
                "they have SGD, Adam and AdamW, and Adagrad for models with a lockstep.torch.Embedding"
            )
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            raise UsageError("ReduceLROnPlateau is refused: a restarted worker could not work out its rate")
        if interval not in (None, "epoch", "step"):
            raise UsageError(f"lr_interval must be 'epoch' or 'step', not {interval!r}")
        self.name = names[type(optimizer)]
        self._optimizer, self._scheduler = optimizer, scheduler
        is_cyclic = isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
        self._interval = interval or ("step" if is_cyclic else "epoch")
        self._history = [self._read()]
        self._last_epoch = getattr(scheduler, "last_epoch", None)
        self.has_momentum = any(settings.momentum != 0 for settings in self._history[0])
        optimizer.register_step_pre_hook(_refuse_step)

    def at(self, epoch: int, step: int) -> "ctypes.Array[OptimizerSettings]":
        if self._scheduler is None:
            return self._checked(self._read())
        if getattr(self._scheduler, "last_epoch", None) != self._last_epoch:
            raise UsageError("the trainer steps the lr_scheduler; take the script's own scheduler.step() out")
        index = epoch if self._interval == "epoch" else step
        while len(self._history) <= index:
            self._optimizer._opt_called = True  # type: ignore[attr-defined]  # Or the scheduler warns.
            self._scheduler.step()
            self._last_epoch = getattr(self._scheduler, "last_epoch", None)
            self._history.append(self._checked(self._read()))
        return self._history[index]

    def _checked(self, groups: "ctypes.Array[OptimizerSettings]") -> "ctypes.Array[OptimizerSettings]":
        if not self.has_momentum and any(settings.momentum != 0 for settings in groups):
            raise UsageError("momentum cannot be turned on later; start with a small one")
        return groups

    def _read(self) -> "ctypes.Array[OptimizerSettings]":
        groups = [self._settings_of(group) for group in self._optimizer.param_groups]
        return (OptimizerSettings * len(groups))(*groups)

    def _settings_of(self, group: dict[str, Any]) -> OptimizerSettings:
        for option in _REFUSED:
            if group.get(option):
                raise UsageError(f"the servers cannot run {type(self._optimizer).__name__} with {option}")
        name = "nag" if group.get("nesterov") else "adamw" if group.get("decoupled_weight_decay") else self.name
        numbers = (group["lr"], group.get("momentum", 0), group["weight_decay"], *group.get("betas", (0, 0)))
        return OptimizerSettings(_ENCODED[name], *map(float, numbers), group.get("eps", 1e-8), 0, 1)


# The structures point into these.
_ENCODED = {name: name.encode() for name in ("sgd", "nag", "adam", "adamw", "adagrad")}


def _refuse_step(*_: object) -> None:
    raise UsageError("take optimizer.step() out: trainer.backward(loss) has the servers update the weights")
