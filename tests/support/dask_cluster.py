"""A real `dask scheduler` and real `dask worker` processes, on loopback."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.servers import free_port

_QUIET = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class DaskCluster:
    def __init__(self, protocol="tcp", env=None):
        self.port = free_port()
        self.protocol = protocol
        self.address = f"{protocol}://127.0.0.1:{self.port}"
        self.scheduler = None
        self.workers = []
        self._env = env or {}
        self._folder = tempfile.TemporaryDirectory(prefix="aioflow-dask-", ignore_cleanup_errors=True)
        self._numbers = itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in filter(None, [*self.workers, self.scheduler]):
            self.kill(process)
        self._folder.cleanup()

    def start_scheduler(self):
        self.scheduler = self._start(["scheduler", "--port", str(self.port), "--protocol", self.protocol], {})
        self.wait_for(self.scheduler, "Scheduler at")

    def add_worker(self, *options, threads=2, env=None, wait=True):
        worker = self._start(["worker", self.address, "--no-nanny", "--nthreads", str(threads), *options], env or {})
        self.workers.append(worker)
        if wait:
            self.wait_for(worker, "Registered to")
        return worker

    def kill(self, process):
        process.kill()
        process.wait()
        if process in self.workers:
            self.workers.remove(process)

    def wait_for(self, process, line):
        while line not in process.log.read_text():
            assert process.poll() is None, process.log.read_text()
            time.sleep(0.05)

    def _start(self, arguments, env):
        folder = Path(self._folder.name)
        log = folder / f"{next(self._numbers)}.log"
        # The cluster knows nothing of the engine's home, store or key.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AIOFLOW_")}
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *arguments, *_QUIET],
                env={**inherited, "DASK_TEMPORARY_DIRECTORY": str(folder), **self._env, **env},
                cwd=folder,
                stdout=output,
                stderr=output,
            )
        process.log = log
        return process
