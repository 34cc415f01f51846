"""Servers on loopback, started and stopped by the tests."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


def program(name):
    """pynetdicom installs scripts named like DCMTK's, which are passed over."""
    folders = [*os.environ["PATH"].split(os.pathsep), "/usr/sbin"]
    found = filter(None, (shutil.which(name, path=folder) for folder in folders))
    own = Path(sys.executable).parent
    programs = (one for one in map(Path, found) if one.parent != own and not _is_pythons(one))
    return str(next(programs, "")) or pytest.skip(f"needs {name}")


def _is_pythons(path):
    with path.open("rb") as file:
        return b"pynetdicom" in file.read(500)


@contextmanager
def running(command, port, **options):
    def is_up():
        assert process.poll() is None, "the server has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([str(part) for part in command], **options) as process:
        try:
            wait_for(is_up)
            yield process
        finally:
            process.kill()


def serving(port, *arguments, wait_on=None, **options):
    """It never keeps anything in the user's own data directory."""
    command = [sys.executable, "-m", "retifuse", "serve", "--port", port, *arguments]
    command += [] if "--workspace" in arguments else ["--no-workspace"]
    return running(command, wait_on or port, **options)
