"""Running code in a fresh interpreter."""

import os
import subprocess
import sys
from pathlib import Path

_TESTS = Path(__file__).parents[1]


def run_python(code):
    """What it prints. It can import the checkout's package, and `support`."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [_TESTS.parent, _TESTS]))}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout
