"""Debian's real programs, which the tests install when they may."""

import functools
import os
import shutil
import subprocess

import pytest


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout


def require_root(why):
    if os.geteuid() != 0:
        pytest.skip(f"needs root, {why}")


@functools.cache
def update_package_lists():
    run("apt-get", "update", "-qq")


def require_packages(*packages):
    if not shutil.which("dpkg-query"):
        pytest.skip(f"needs Debian's packages {', '.join(packages)}")
    states = subprocess.run(["dpkg-query", "-W", "-f=${Status}\n", *packages], capture_output=True, text=True)
    if states.stdout.count("install ok installed") == len(packages):
        return
    require_root(f"to install {', '.join(packages)}")
    update_package_lists()
    # Under RUNLEVEL=1 a package starts no service. The tests start their own.
    environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive", "RUNLEVEL": "1"}
    run("apt-get", "install", "-y", "-qq", "--no-install-recommends", *packages, env=environment)
