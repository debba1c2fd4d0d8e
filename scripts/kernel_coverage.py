"""Runs tests on the virtual GPU, and lists the lines and branches of kernels/ that none reached.

The arguments go to pytest. The exit status is 1 if a test fails or a line is not reached.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
Place = tuple[str, int]


def read_counts(folder: Path) -> tuple[dict[Place, int], dict[tuple[Place, int], int]]:
    """Return how often each line and each branch ran, summed over all modules and variants."""
    lines: dict[Place, int] = defaultdict(int)
    branches: dict[tuple[Place, int], int] = defaultdict(int)
    for notes in folder.glob("*.gcno"):
        command = ["gcov", "--json-format", "--stdout", "--branch-probabilities", notes]
        output = subprocess.run(command, capture_output=True, check=True, cwd=folder).stdout
        for file in json.loads(output)["files"]:
            if (CHECKOUT / "kernels" / Path(file["file"]).name).exists():
                for line in file["lines"]:
                    place = Path(file["file"]).name, line["line_number"]
                    lines[place] += line["count"]
                    for number, branch in enumerate(line["branches"]):
                        branches[place, number] += branch["count"]
    return lines, branches


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"VIRTUAL_GPU_CACHE": folder, "VIRTUAL_GPU_COVERAGE": "1"}
        command = [sys.executable, "-m", "pytest", "-q", "-m", "virtual_gpu", *sys.argv[1:]]
        # Those run none of kernels/, and need the checks that a build for coverage leaves out.
        command.append("--ignore=tests/virtual_gpu/tests")
        status = subprocess.run(command, cwd=CHECKOUT, env=environment, check=False).returncode
        lines, branches = read_counts(Path(folder))
    missed = {place for place, count in lines.items() if not count}
    partly = {place for (place, _), count in branches.items() if not count} - missed
    for name, number in sorted(missed | partly):
        text = (CHECKOUT / "kernels" / name).read_text("utf-8").splitlines()[number - 1].strip()
        print(f"{name}:{number}: {'not' if (name, number) in missed else 'partly'} run: {text}")
    for label, counts in (("lines", lines), ("branches", branches)):
        print(f"{sum(map(bool, counts.values()))} of {len(counts)} {label}")
    return 1 if status or missed or not lines else 0


if __name__ == "__main__":
    sys.exit(main())
