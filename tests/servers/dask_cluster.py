"""A real Dask scheduler and workers on loopback, each a process in a folder of its own."""

import contextlib
import json
import os
import subprocess
import sys

from tests.servers.ports import wait_until
from weightsmith.processes import GuardedProcess

_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class DaskCluster:
    def __init__(self, folder):
        from distributed import Client

        self.folder = folder
        self.processes = {}
        file = folder / "scheduler.json"
        self._start("scheduler", "scheduler", ["--port", "0", "--scheduler-file", str(file)], {})
        self.address = wait_until(lambda: _address_in(file))
        self.client = Client(self.address, set_as_default=False)

    def add_workers(self, *names, env=None):
        for name in names:
            options = [self.address, "--name", name, "--nthreads", "1", "--no-nanny", "--memory-limit", "0"]
            self._start(name, "worker", [*options, "--local-directory", "."], env or {})
        wait_until(lambda: set(names) <= self.workers().keys())

    def workers(self):
        """Their addresses by name."""
        return {worker["name"]: key for key, worker in self.client.scheduler_info()["workers"].items()}

    def kill(self, name):
        self.processes.pop(name).kill()
        wait_until(lambda: name not in self.workers())

    def close(self):
        self.client.close()
        for process in self.processes.values():
            process.kill()

    def _start(self, name, kind, options, env):
        home = self.folder / name
        home.mkdir(parents=True, exist_ok=True)
        quiet = {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False", "DASK_TEMPORARY_DIRECTORY": str(home)}
        with open(home / "log", "wb") as log:
            self.processes[name] = GuardedProcess(
                [sys.executable, "-m", f"distributed.cli.dask_{kind}", *_LOOPBACK, *options],
                cwd=home,
                env=os.environ | quiet | env,
                stdout=log,
                stderr=subprocess.STDOUT,
            )


def _address_in(file):
    with contextlib.suppress(OSError, ValueError):
        return json.loads(file.read_text())["address"]
