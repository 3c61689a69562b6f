"""Gives a script that was started without `lockstep launch` a scheduler and a server of its own."""

import atexit
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lockstep._library import Error, tree

START_SECONDS = 60
END_SECONDS = 600  # The scheduler writes the model then.


def start_nodes() -> dict[str, str]:
    """Returns the environment that a worker needs. Both nodes end when that worker does."""
    Path("runs").mkdir(exist_ok=True)
    out = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs"))
    variables = {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": "0",
        "DMLC_NUM_WORKER": "1",
        "DMLC_NUM_SERVER": "1",
        "LOCKSTEP_SECRET": secrets.token_hex(32),
    }

    def start(role: str, *flags: str, errors: int | None = None) -> subprocess.Popen[bytes]:
        command = [str(tree() / "bin" / f"lockstep-{role}"), *flags]
        return subprocess.Popen(command, env=os.environ | variables, stdin=subprocess.DEVNULL, stderr=errors)

    scheduler = start("scheduler", f"--out={out}", "--max_restarts=0", "--step_timeout=31536000")
    deadline = time.monotonic() + START_SECONDS
    while not (out / "status.json").exists():
        if scheduler.poll() is not None or time.monotonic() > deadline:
            scheduler.kill()
            raise Error("the scheduler did not start")
        time.sleep(0.005)
    variables["DMLC_PS_ROOT_PORT"] = str(json.loads((out / "status.json").read_text())["port"])
    server = start("server", errors=subprocess.DEVNULL)
    atexit.register(_end_nodes, os.getpid(), scheduler, server)
    return variables


def _end_nodes(parent: int, scheduler: subprocess.Popen[bytes], server: subprocess.Popen[bytes]) -> None:
    if os.getpid() != parent:
        return
    if hasattr(sys, "last_value"):  # The script has crashed, and will not take its leave.
        scheduler.terminate()
    for node in (scheduler, server):
        node.wait(END_SECONDS)
