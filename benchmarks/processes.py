"""Fresh interpreters, for what cannot be measured or survived in this one."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[1]


def python(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", module, *map(str, arguments)]


def start(
    command: Sequence[str], log: Path, variables: Mapping[str, str], own_group: bool = False
) -> "subprocess.Popen[bytes]":
    """Runs in the checkout, so that nothing has to be installed."""
    with log.open("wb") as output:
        return subprocess.Popen(
            command,
            cwd=CHECKOUT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=own_group,
        )


def tail(log: Path, lines: int = 25) -> str:
    return "\n".join(log.read_text("utf-8", "replace").splitlines()[-lines:])


def probe(name: str, variables: Mapping[str, str], /, **arguments: Any) -> dict[str, float]:
    """Calls a function of `benchmarks.probes` in a fresh process."""
    with tempfile.TemporaryDirectory() as folder:
        log, result = Path(folder, "log"), Path(folder, "result")
        command = python("benchmarks.probes", name, json.dumps(arguments, default=str), result)
        if status := start(command, log, variables).wait():
            raise RuntimeError(f"{name}({arguments}) ended with status {status}:\n{tail(log)}")
        return json.loads(result.read_text())
