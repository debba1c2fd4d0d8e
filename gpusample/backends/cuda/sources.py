"""The text of the kernels, and the declarations in it that launches are checked against."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).resolve().parents[2]
FOLDER = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

_KERNEL = re.compile(r"^KERNEL (?:__launch_bounds__\S+\s+)?(\w+)\((.*?)\)", re.M | re.S)
_FIELD = re.compile(r"(?:const )?(\w+)(\*?) (\w+)(?:\[(\d+)\])?")


class Field(NamedTuple):
    """A kernel's parameter or a struct's member."""

    name: str
    type: str
    pointer: bool
    length: int  # of an array; else 0


@functools.cache
def source(module: str) -> str:
    """Return `module`.cu with its includes written in, since CuPy's cache misses their edits."""
    seen: set[str] = set()

    def expand(name: str) -> list[str]:
        if name in seen:
            return []
        seen.add(name)
        lines = [f'#line 1 "{name}"']
        for number, line in enumerate((FOLDER / name).read_text("utf-8").splitlines(), 1):
            if included := re.fullmatch(r'#include "(.+)"', line):
                lines += [*expand(included[1]), f'#line {number + 1} "{name}"']
            else:
                lines.append("" if line == "#pragma once" else line)
        return lines

    return "\n".join(expand(f"{module}.cu")) + "\n"


def options(id_bytes: int, offset_bytes: int) -> tuple[str, ...]:
    """Return the compiler's options for node ids and offsets of so many bytes."""
    return ("--std=c++17", f"-DID=i{8 * id_bytes}", f"-DOFFSET=i{8 * offset_bytes}")


@functools.cache
def kernels() -> dict[str, tuple[str, tuple[Field, ...]]]:
    """Return the module and the parameters of each kernel, by its name."""
    return {
        name: (path.stem, _fields(parameters.split(",")))
        for path in sorted(FOLDER.glob("*.cu"))
        for name, parameters in _KERNEL.findall(_code(path))
    }


@functools.cache
def structs() -> dict[str, tuple[Field, ...]]:
    """Return the members of each of the kernels' structs, by its name."""
    return {
        name: _fields(body.split(";")[:-1])
        for path in sorted(FOLDER.glob("*.cu*"))
        for name, body in re.findall(r"^struct (\w+) \{(.*?)\};", _code(path), re.M | re.S)
    }


def _code(path: Path) -> str:
    return re.sub(r"//.*", "", path.read_text("utf-8"))


def _fields(declarations: list[str]) -> tuple[Field, ...]:
    fields = []
    for declaration in declarations:
        match = _FIELD.fullmatch(" ".join(declaration.split()))
        if match is None:
            raise SyntaxError(f"the launcher cannot read the declaration {declaration.strip()!r}")
        fields.append(Field(match[3], match[1], bool(match[2]), int(match[4] or 0)))
    return tuple(fields)
