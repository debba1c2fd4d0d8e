"""Calling a function in a fresh interpreter, to measure start-up time or peak memory."""

import importlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.baselines import torch_sparse_build
from benchmarks.harness import processes


def call_in_fresh_process(
    function: Callable[..., dict[str, Any]], variables: Mapping[str, str], /, **arguments: Any
) -> dict[str, Any]:
    """Return the result of `function(**arguments)`, called in a new process.

    `variables` are added to its environment. The arguments and the result travel as JSON, so paths
    and devices arrive as strings.
    """
    module, name = function.__module__, function.__name__
    with tempfile.TemporaryDirectory() as folder:
        log, result = Path(folder, "log"), Path(folder, "result")
        encoded = json.dumps(arguments, default=str)
        command = processes.python(__name__, module, name, encoded, result)
        if status := processes.start(command, log, variables).wait():
            output = processes.tail(log)
            raise RuntimeError(f"{name}({arguments}) ended with status {status}:\n{output}")
        return json.loads(result.read_text())


def main(argv: Sequence[str]) -> int:
    """Make the call in the new process, and write its result to a file."""
    module, name, arguments, result = argv
    if built := os.environ.get(torch_sparse_build.VARIABLE):
        torch_sparse_build.load(Path(built))
    function = getattr(importlib.import_module(module), name)
    Path(result).write_text(json.dumps(function(**json.loads(arguments))))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
