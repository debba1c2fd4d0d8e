"""Calling the methods of an object that lives in another Python environment.

Both sides run this module, so it imports only the standard library, and works on Python 3.10.
Requests and replies are lines of JSON.
"""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.harness import processes

_SECONDS_TO_EXIT = 10


class RemoteError(Exception):
    """The other process raised an error or died. `missing` names a package that it lacks."""

    def __init__(self, message: str, missing: str | None = None) -> None:
        super().__init__(message)
        self.missing = missing


class Remote:
    """An object in another process."""

    def __init__(self, process: "subprocess.Popen[str]", log: Path) -> None:
        self._process, self._log = process, log

    def call(self, method: str, **arguments: Any) -> Any:
        """Call a method of the object and return its result. Paths arrive as strings."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        with contextlib.suppress(BrokenPipeError):  # then there is no reply either
            print(json.dumps([method, arguments], default=str), file=requests, flush=True)
        line = replies.readline()
        if not line:
            status, output = self._process.wait(), processes.tail(self._log)
            raise RemoteError(f"the process ended with status {status} in {method}:\n{output}")
        reply = json.loads(line)
        if "error" in reply:
            raise RemoteError(reply["error"], reply["missing"])
        return reply["result"]


@contextlib.contextmanager
def started(
    python: Path, path: str, variables: Mapping[str, str], /, **arguments: Any
) -> Iterator[Remote]:
    """Start an interpreter, and make an object there from the class at `path`, `module:Class`."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        process = subprocess.Popen(
            [python, "-m", __name__],
            cwd=processes.CHECKOUT,
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        try:
            remote = Remote(process, Path(log.name))
            remote.call(path, **arguments)
            yield remote
        finally:
            try:
                process.communicate(timeout=_SECONDS_TO_EXIT)  # the end of its input stops it
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _serve() -> None:
    """Answer requests until the input ends. The first one makes the object."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints goes to the log
    served = None
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            if served is None:
                module, name = method.split(":")
                served, result = getattr(importlib.import_module(module), name)(**arguments), None
            else:
                result = getattr(served, method)(**arguments)
            reply = json.dumps({"result": result})
        except Exception as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            reply = json.dumps({"error": traceback.format_exc().strip(), "missing": missing})
        print(reply, file=replies, flush=True)


if __name__ == "__main__":
    _serve()
