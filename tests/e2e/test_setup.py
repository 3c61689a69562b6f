"""Setting up and installing."""

import functools
import hashlib
import http.server
import shutil
import subprocess
import threading

import pytest
from support.jobs import ROOT, not_under_sanitizers
from support.system import run

# Stands in for micromamba's download: it records how it was asked to make an environment.
FAKE_MICROMAMBA = b'#!/bin/sh\nmkdir -p "$5" && echo "$@" >"$5/asked"\n'


@pytest.fixture
def releases(tmp_path):
    folder = tmp_path / "releases"
    folder.mkdir()
    (folder / "micromamba-linux-64").write_bytes(FAKE_MICROMAMBA)
    (folder / "micromamba-linux-64.sha256").write_text(hashlib.sha256(FAKE_MICROMAMBA).hexdigest())
    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield folder, f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


def set_up(tmp_path, url):
    """Asks for the build environment on a machine that has only the basic tools."""
    tools = tmp_path / "bin"
    if not tools.exists():
        tools.mkdir()
        for name in (
            "curl",
            "wget",
            "uname",
            "sha256sum",
            "head",
            "tail",
            "mkdir",
            "rm",
            "mv",
            "chmod",
            "touch",
            "flock",
        ):
            if path := shutil.which(name):
                (tools / name).symlink_to(path)
    script = "set -euo pipefail; source tools/env/environments.sh; environment build environment.yml"
    variables = {"PATH": str(tools), "HOME": str(tmp_path), "LOCKSTEP_MICROMAMBA_URL": url}
    return subprocess.run(
        [shutil.which("bash"), "-c", script], cwd=ROOT, env=variables, capture_output=True, text=True, timeout=60
    )


def test_micromamba_is_fetched_when_there_is_no_conda_tool(tmp_path, releases):
    folder, url = releases
    prefix = set_up(tmp_path, url).stdout.strip()
    assert (tmp_path / prefix / "asked").read_text().split() == [
        "env",
        "create",
        "--quiet",
        "--prefix",
        prefix,
        "--file",
        "environment.yml",
    ]
    shutil.rmtree(folder)
    again = set_up(tmp_path, url)
    assert (again.stdout.strip(), again.stderr) == (prefix, "")


@pytest.mark.parametrize("tool", ["micromamba", "mamba", "conda"])
def test_an_installed_tool_is_used(tmp_path, releases, tool):
    assert "could not fetch" in set_up(tmp_path, releases[1] + "/missing").stderr
    (tmp_path / "bin" / tool).write_bytes(FAKE_MICROMAMBA)
    (tmp_path / "bin" / tool).chmod(0o755)
    assert set_up(tmp_path, releases[1] + "/missing").returncode == 0


def test_a_damaged_download_is_never_run(tmp_path, releases):
    folder, url = releases
    (folder / "micromamba-linux-64").write_bytes(FAKE_MICROMAMBA[:-5])
    done = set_up(tmp_path, url)
    assert done.returncode == 1
    assert "arrived damaged" in done.stderr
    assert not list((tmp_path / ".cache" / "lockstep" / "bin").iterdir())


@not_under_sanitizers
def test_an_installed_tree_runs_after_it_is_moved(launch, tmp_path):
    run(ROOT / "tools" / "dev", "install", "first", cwd=tmp_path)
    moved = (tmp_path / "first").rename(tmp_path / "moved here")
    job = launch("--num_epochs=1", program=moved / "bin" / "lockstep", env={"PATH": "/nowhere", "LD_DEBUG": "files"})
    assert job.metrics[0]["samples"] == 6000
    loaded = {line.partition("calling init: ")[2] for line in job.log.splitlines() if "calling init: " in line}
    system = ("ld-linux", "libc.", "libm.", "libdl.", "libpthread.", "librt.", "libresolv.")
    outside = {path for path in loaded if not path.startswith(str(moved))}
    assert any("libdnnl" in path for path in loaded)
    assert all(path.rpartition("/")[2].startswith(system) for path in outside), outside
