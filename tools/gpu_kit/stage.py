"""What a stage's function is given: the options, a folder, a deadline, and a way to record checks."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, ParamSpec

from gpu_kit.processes import Process, end_descendants
from gpu_kit.report import Outcome, Result, Section
from gpu_kit.verdicts import Failure, Skip

KIT = Path(__file__).resolve().parents[1]
TREE = KIT / "tree"
LOCKSTEP = TREE / "bin" / "lockstep"

_Arguments = ParamSpec("_Arguments")


@dataclass
class Host:
    device: str  # "cuda" or "cpu"
    small: bool
    has_device: bool = True
    gpus: int = 0  # As many as Lockstep sees.
    gpus_are_alike: bool = True
    cores: int = len(os.sched_getaffinity(0))

    @property
    def fast_precision(self) -> str:
        return "tf32" if self.device == "cuda" else "float32"

    @property
    def servers(self) -> int:
        """For a timed job. One server's update of ResNet-50 would take half as long as a GPU's whole step."""
        return max(1, min(4, self.cores // 4))

    def device_flags(self, precision: str = "float32", gpus: str = "0") -> list[str]:
        """`precision` is float32, tf32, bfloat16 or fast_math."""
        if self.device == "cpu":
            if precision != "float32":
                raise Skip(f"the CPU has no rehearsal of {precision}")
            return ["--device=cpu"]
        flags = {"float32": [], "fast_math": ["--fast_math"]}.get(precision, [f"--dtype={precision}"])
        return ["--device=cuda", f"--gpus={gpus}", *flags]

    def needs_two_gpus(self) -> None:
        if self.gpus < 2:
            raise Skip(f"needs two GPUs, and this run has {self.gpus}")


class Stage:
    def __init__(self, host: Host, section: Section, folder: Path, seconds: float) -> None:
        self.host, self.folder = host, folder
        self._section, self._deadline = section, time.monotonic() + seconds
        self._processes: list[Process] = []
        self._paths = 0

    def check(
        self,
        name: str,
        function: Callable[Concatenate["Stage", _Arguments], str],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> None:
        """Records a pass with what `function` returns, or what it raises. Whatever it has started is ended.

        Lockstep goes round a cuDNN call that gives wrong numbers. Here that fails the check all the same, since
        the hardware, the library or Lockstep's use of it is at fault.
        """
        try:
            try:
                result = Result(name, Outcome.PASSED, function(self, *args, **kwargs))
            finally:
                replaced = self._tidy_up()
            if wrong := [line for line in replaced if "wrong numbers" in line or "same bits twice" in line]:
                detail = (
                    f"the results are right, but only since {len(wrong)} wrong or unsteady uses of cuDNN were replaced"
                )
                result = Result(name, Outcome.FAILED, detail)
        except Skip as skip:
            result = Result(name, Outcome.SKIPPED, str(skip))
        except Failure as failure:
            result = Result(name, Outcome.FAILED, str(failure), failure.output)
        except Exception as error:
            result = Result(name, Outcome.FAILED, repr(error), traceback.format_exc())
        self.record(result)

    @property
    def has_failed(self) -> bool:
        return any(result.outcome is Outcome.FAILED for result in self._section.results)

    def record(self, result: Result) -> None:
        self._section.results.append(result)
        print(f"{result.outcome.value:8}{self._section.stage}: {result.check}: {result.detail}", flush=True)

    def new_path(self, name: str) -> Path:
        self._paths += 1
        return self.folder / f"{self._paths:03}-{name}"

    def start(self, *command: object) -> Process:
        self._processes.append(Process(list(map(str, command)), self.new_path("output.txt"), self._deadline))
        return self._processes[-1]

    def _tidy_up(self) -> list[str]:
        """Returns the lines that say that a way of cuDNN's was replaced."""
        processes, self._processes = self._processes, []
        replaced = [line for process in processes for line in process.output.splitlines() if " in its place" in line]
        self._section.replaced_algorithms += replaced
        end_descendants()
        return replaced


def python_module(name: str) -> list[str]:
    """The command that runs one of the kit's own programs."""
    return [sys.executable, "-m", f"gpu_kit.{name}"]
