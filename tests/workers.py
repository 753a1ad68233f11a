"""Runs a test's script in real processes: alone, or as workers that talk over loopback.

    with launch(script, "--flag", workers=2) as cluster:
        chief, other = cluster.results()

The script gets the usual TF_CONFIG, and prints its result as JSON on its last line.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


class Cluster:
    """Running processes; `processes[0]` is the chief."""

    def __init__(self, processes, logs):
        self.processes, self._logs = processes, logs

    def output(self, index, stream="out"):
        """What a process has printed so far, to "out" or "err"."""
        return (self._logs / f"{index}.{stream}").read_text()

    def wait_until(self, condition, timeout=120):
        """Polls `condition()`, and fails with the processes' errors if it stays false."""
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"timed out\n{self._errors()}"
            time.sleep(0.02)

    def first_exit(self, timeout=120):
        """Waits for any process to end, and returns its exit code (-9 if it was killed)."""
        self.wait_until(lambda: any(code is not None for code in self._codes()), timeout)
        return min(code for code in self._codes() if code is not None)

    def results(self, timeout=120):
        """Waits for all processes to succeed, and returns each one's last line, parsed."""
        self.wait_until(lambda: any(self._codes()) or None not in self._codes(), timeout)
        assert not any(self._codes()), f"exit codes {self._codes()}\n{self._errors()}"
        return [json.loads(self.output(i).splitlines()[-1]) for i in range(len(self.processes))]

    def _codes(self):
        return [process.poll() for process in self.processes]

    def _errors(self):
        return "\n".join(
            f"--- process {i}\n{self.output(i, 'err')[-4000:]}" for i in range(len(self.processes))
        )


def _free_addresses(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


@contextlib.contextmanager
def launch(script, *arguments, workers=2):
    """Starts `script` once a worker, and kills what still runs on exit. One has no TF_CONFIG."""
    addresses = _free_addresses(workers)
    # gRPC would send even loopback traffic to a proxy.
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    inherited.pop("TF_CONFIG", None)
    with contextlib.ExitStack() as stack:
        logs, processes = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for index in range(workers):
            environment = inherited | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
            if workers > 1:
                task = {"type": "worker", "index": index}
                environment["TF_CONFIG"] = json.dumps(
                    {"cluster": {"worker": addresses}, "task": task}
                )
            out, err = (
                stack.enter_context((logs / f"{index}.{s}").open("w")) for s in ("out", "err")
            )
            command = [sys.executable, "-P", str(script), *map(str, arguments)]
            process = subprocess.Popen(command, env=environment, stdout=out, stderr=err)
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        yield Cluster(processes, logs)
