"""Puts the programs and the library into the wheel. It builds them unless LOCKSTEP_TREE names a tree."""

import os
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUILD_TIMEOUT_SECONDS = 7200


class TreeHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        tree = Path(os.environ.get("LOCKSTEP_TREE") or Path(self.root) / "build" / "tree")
        if "LOCKSTEP_TREE" not in os.environ:
            dev = str(Path(self.root) / "tools" / "dev")
            subprocess.run([dev, "build"], check=True, timeout=BUILD_TIMEOUT_SECONDS)
            subprocess.run([dev, "bazel", "shutdown"], check=False, timeout=60)
        manifest = "share/lockstep/manifest"
        names = [line.split(maxsplit=1)[1] for line in (tree / manifest).read_text().splitlines()]
        build_data["force_include"].update({str(tree / name): f"lockstep/tree/{name}" for name in [*names, manifest]})
        build_data.update(pure_python=False, tag="py3-none-manylinux_2_28_x86_64")
