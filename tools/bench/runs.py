"""Single runs of Lockstep and of its peers: two workers of one thread, on one host or across a link."""

import functools
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from link import Link

PEERS = Path(__file__).parent / "peer"
TIMEOUT_SECONDS = 1800
Command = list[str]
# What lockstep.torch asks of glibc by itself.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
DDP_SETTINGS: dict[str, tuple[Command, dict[str, str]]] = {
    "plain": ([], {}),
    "malloc": ([], KEEP_FREED_MEMORY),
    "compiled": (["--compile"], KEEP_FREED_MEMORY),
}


@dataclass(frozen=True)
class Work:
    model: str
    global_batch: int
    steps: int  # Of each of Lockstep's two epochs. The first warms up.
    peer_steps: int
    flags: tuple[str, ...] = ()
    peer_flags: tuple[str, ...] = ()
    dtype: str = "float32"

    def job_flags(self) -> Command:
        data = ["--benchmark", f"--num_examples={self.steps * self.global_batch}", "--num_epochs=2"]
        job = [f"--model={self.model}", f"--global_batch_size={self.global_batch}", "--lr=0.001", "--mom=0.9"]
        job += [f"--dtype={self.dtype}"] * (self.dtype != "float32")
        return [*job, *data, *self.flags, "--threads=1", "--device=cpu", "--checkpoint_steps=1000000"]


@dataclass(frozen=True)
class Script:
    model: str
    batch_size: int
    steps: int
    steps_an_epoch: int

    def command(self) -> Command:
        flags = [f"--{name}={value}" for name, value in vars(self).items() if name != "model"]
        return [sys.executable, str(PEERS / "script.py"), self.model, *flags]


@dataclass(frozen=True)
class Result:
    value: float  # Samples a second, or milliseconds a round.
    peak_mb: float | None = None  # Of a worker.
    setting: str = ""  # With which a peer was fastest.


@contextmanager
def running(*nodes: tuple[Command, dict[str, str]]) -> Iterator[list[subprocess.Popen[str]]]:
    """Each command has its own environment on top of this one. Whatever still runs at the end is ended."""
    processes = [
        subprocess.Popen(
            command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        for command, variables in nodes
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def output_of(*nodes: tuple[Command, dict[str, str]]) -> str:
    with running(*nodes) as processes:
        outputs = [process.communicate(timeout=TIMEOUT_SECONDS)[0] for process in processes]
        if any(process.returncode != 0 for process in processes):
            sys.exit(f"{' '.join(nodes[0][0])} failed:\n{''.join(outputs)}")
    return "".join(outputs)


def figures_in(output: str) -> dict[str, Any]:
    """Of the last line that has JSON, which a launcher may have put a name before."""
    line = [line for line in output.splitlines() if line.endswith("}")][-1]
    return json.loads(line[line.index("{") :])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Lockstep:
    def __init__(self, tree: Path) -> None:
        self.tree, self.program = tree, str(tree / "bin" / "lockstep")

    def run(self, *arguments: str) -> str:
        return output_of(([self.program, *arguments], {}))

    def train(self, work: Work, link: Link | None = None) -> Result:
        with tempfile.TemporaryDirectory() as out:
            flags = [*work.job_flags(), f"--out={out}"]
            if link:
                self._run_across(link, flags, [f"{self.program}-worker"])
            else:
                self.run("launch", "-n", "2", "-s", "1", *flags)
            return self.result_in(Path(out))

    def run_script(self, script: Script, back_end: str | None = None) -> dict[str, Any]:
        """Under Job, or under DDP on `back_end`."""
        return self._launch([*script.command(), *([f"--back_end={back_end}"] if back_end else [])], servers=1)

    def all_reduce(self, megabytes: float, back_end: str) -> Result:
        arguments = [back_end, str(megabytes), "20" if megabytes > 1 else "5000"]
        return Result(self._launch([sys.executable, str(PEERS / "all_reduce.py"), *arguments], 2)["milliseconds"])

    def many_keys(self, count: int) -> Result:
        return Result(self._launch([sys.executable, str(PEERS / "keys.py"), str(count)], servers=1)["milliseconds"])

    def flops(self, work: Work) -> float:
        """Of training on one sample by the direct method, with a backward pass of twice the forward one."""
        (forward,) = re.findall(r"(\S+) FLOPs \(", self.run("describe", f"--model={work.model}", *work.flags))
        return 3 * float(forward)

    def _launch(self, command: Command, servers: int) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as out:
            flags = ["-n", "2", "-s", str(servers), "--threads=1", "--checkpoint_steps=1000000", f"--out={out}"]
            return figures_in(output_of(([self.program, "launch", *flags, *command], KEEP_FREED_MEMORY)))

    def round(self, megabytes: float, link: Link | None = None, *flags: str, servers: int = 2) -> Result:
        size = [f"--megabytes={megabytes}", *flags]
        if link is None:
            output = self.run("bench", "pushpull", "-n", "2", "-s", str(servers), *size)
        else:
            with tempfile.TemporaryDirectory() as out:
                output = self._run_across(
                    link, [f"--out={out}"], [self.program, "bench", "pushpull-worker", *size, "--rounds=8"]
                )
        return Result(figures_in(output)["milliseconds"])

    def result_in(self, out: Path) -> Result:
        last_epoch = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
        nodes = json.loads((out / "status.json").read_text())["nodes"]
        peak = max(node["peak_memory_bytes"] for node in nodes if node["name"].startswith("worker"))
        return Result(last_epoch["samples_per_second"], peak / 2**20)

    def _run_across(self, link: Link, flags: Command, worker: Command) -> str:
        """A server beside each worker."""
        job = {
            "DMLC_PS_ROOT_URI": link.address(0),
            "DMLC_PS_ROOT_PORT": "9091",
            "LOCKSTEP_SECRET": secrets.token_hex(16),
        }
        job |= {"DMLC_NUM_WORKER": "2", "DMLC_NUM_SERVER": "2"}
        nodes = [([*link.inside(0), f"{self.program}-scheduler", *flags], job)]
        for side in (0, 1):
            nodes += [([*link.inside(side), *worker], job | {"DMLC_WORKER_ID": str(side)})]
            nodes += [([*link.inside(side), f"{self.program}-server"], job)]
        return output_of(*nodes)


def _run_ddp(arguments: Command, link: Link | None, variables: dict[str, str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(PEERS / "ddp.py"), *arguments, f"--rendezvous={folder}/rendezvous"]
        variables = variables | {"GLOO_SOCKET_IFNAME": link.INTERFACE if link else "lo"}
        ranks = [([*(link.inside(rank) if link else []), *command, f"--rank={rank}"], variables) for rank in (0, 1)]
        return figures_in(output_of(*ranks))


def _ddp_train_with(work: Work, setting: str) -> Result:
    flags, variables = DDP_SETTINGS[setting]
    sizes = [f"--batch_size={work.global_batch}", f"--steps={work.peer_steps}"]
    figures = _run_ddp(["train", work.model, *sizes, *work.peer_flags, *flags], None, variables)
    return Result(figures["samples_per_second"], figures["peak_rss_mb"], setting)


@functools.cache
def _fastest_setting(work: Work) -> str:
    speeds = {setting: _ddp_train_with(work, setting).value for setting in DDP_SETTINGS}
    print(f"DDP on {work.model}:", ", ".join(f"{name} {speed:.4g}" for name, speed in speeds.items()), file=sys.stderr)
    return max(speeds, key=speeds.__getitem__)


def ddp_train(work: Work) -> Result:
    return _ddp_train_with(work, _fastest_setting(work))


def ddp_round(megabytes: float, link: Link | None = None) -> Result:
    steps = 8 if link else 20 if megabytes > 1 else 2000
    arguments = ["allreduce", f"--megabytes={megabytes}", f"--steps={steps}"]
    return Result(_run_ddp(arguments, link, KEEP_FREED_MEMORY)["milliseconds"])


def mxnet(python: Path, *arguments: str) -> dict[str, Any]:
    """dist_sync with the same nodes as Lockstep has in that row."""
    servers = 2 if arguments[0] == "round" else 1
    job = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": str(free_port()), "DMLC_NODE_HOST": "127.0.0.1"}
    job |= {"DMLC_NUM_WORKER": "2", "DMLC_NUM_SERVER": str(servers), "OMP_NUM_THREADS": "1"}
    job |= {"LD_LIBRARY_PATH": str(python.parents[1] / "lib")}
    roles = ["worker", "worker", "scheduler", *["server"] * servers]
    return figures_in(
        output_of(*(([str(python), str(PEERS / "mx.py"), *arguments], job | {"DMLC_ROLE": role}) for role in roles))
    )
