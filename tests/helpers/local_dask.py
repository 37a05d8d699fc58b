"""A Dask scheduler and single-threaded workers as processes on loopback, for the tests and the benchmarks."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import distributed

import voc_fv

STARTUP_TIMEOUT_SECONDS = 60
POLL_INTERVAL_SECONDS = 0.05


class LocalDask:
    """A context manager that starts a scheduler with no workers. Its log and scheduler file are in `directory`."""

    def __init__(self, directory):
        self._directory = directory
        self.workers = []
        scheduler_file = directory / "scheduler.json"
        options = ("--port", 0, "--dashboard-address", "127.0.0.1:0", "--scheduler-file", scheduler_file)
        self.scheduler = self._start_process("scheduler", *options)
        self._wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        self.address = json.loads(scheduler_file.read_text())["address"]

    def ensure_workers(self, count):
        """Start workers until there are at least `count`, and wait until they have connected."""
        while len(self.workers) < count:
            is_last = len(self.workers) == count - 1
            self.add_worker(wait=is_last)

    def add_worker(self, python_path=None, wait=True):
        """Start a worker that imports vocfv from `python_path`, if given. If `wait`, block until it has connected."""
        options = ("--nthreads", 1, "--no-nanny", "--dashboard-address", "127.0.0.1:0")
        self.workers.append(self._start_process("worker", self.address, *options, python_path=python_path))
        if wait:
            self._wait_for_workers()

    def kill_worker(self, worker):
        """Kill the process `worker`, and wait until the scheduler has removed it."""
        worker.kill()
        worker.wait()
        self.workers.remove(worker)
        self._wait_for_workers()

    def kill_busiest_worker(self):
        """Kill the worker that stores the most task results."""
        with self.create_client() as client:
            result_counts_and_pids = client.run(lambda dask_worker: (len(dask_worker.data), os.getpid()))
        _, pid = max(result_counts_and_pids.values())
        self.kill_worker(next(worker for worker in self.workers if worker.pid == pid))

    def create_client(self):
        """Return a new client of the scheduler."""
        return distributed.Client(self.address, set_as_default=False)

    def _wait_for_workers(self):
        """Block until the scheduler has as many workers as there are worker processes."""
        with self.create_client() as client:
            self._wait_until(lambda: len(client.nthreads()) == len(self.workers))

    def _start_process(self, subcommand, *options, python_path=None):
        """Start `dask <subcommand> <options>`. `python_path` defaults to this checkout."""
        command = [sys.executable, "-m", "dask", subcommand, *map(str, options)]
        command += ["--host", "127.0.0.1", "--no-dashboard"]
        environment = os.environ | {"PYTHONPATH": str(python_path or Path(voc_fv.__file__).parent.parent)}
        with (self._directory / "dask.log").open("a") as log_file:
            return subprocess.Popen(command, cwd=self._directory, env=environment, stdout=log_file, stderr=log_file)

    def _wait_until(self, condition):
        """Poll until `condition()` is true. Raises `TimeoutError`, with Dask's log, after the startup timeout."""
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError((self._directory / "dask.log").read_text())
            time.sleep(POLL_INTERVAL_SECONDS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (*self.workers, self.scheduler):
            process.kill()
            process.wait()
