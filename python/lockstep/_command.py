"""The `lockstep` command of a pip installation."""

import os
import sys
from pathlib import Path

from lockstep._library import tree


def main() -> None:
    # A worker's `python` is this one, whether or not its environment has been activated.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    program = tree() / "bin" / "lockstep"
    os.execv(program, [str(program), *sys.argv[1:]])
