"""Tells the user what each layer computed, and which line of the model is to blame."""

import os
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch_geometric
from torch import nn

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH, _PYG = (os.path.dirname(p.__file__ or "") + os.sep for p in (torch, torch_geometric))


@dataclass(eq=False)
class Note:
    """What became of one call of a layer."""

    layer: nn.Module
    all_rows: int | None = None
    all_edges: int | None = None
    rows: int | None = None  # None if it was skipped
    edges: int | None = None
    why: str = ""  # it ran whole

    def ran(self, rows: int, edges: int, why: str) -> None:
        self.rows, self.edges, self.why = rows, edges, why


def caller() -> tuple[nn.Module | None, str]:
    """The innermost module that is running, and the model's line that is."""
    frames = []  # not this one, since the cycle would keep the model's locals alive
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "_run_model":
            break
        frames.append((frame, line))
    forwards = (frame for frame, _ in frames if frame.f_code.co_name == "forward")
    owners = (frame.f_locals.get("self") for frame in forwards)
    return next((o for o in owners if isinstance(o, nn.Module)), None), _line(frames)


def line_of(error: BaseException) -> str:
    """The model's line at which an error was raised."""
    return _line([*traceback.walk_tb(error.__traceback__)][::-1])


def _line(frames: list[tuple[FrameType, int]]) -> str:
    """The first of the lines that is the user's, or else PyG's."""
    places = [(frame.f_code.co_filename, line) for frame, line in frames]
    for skipped in ((_OURS, _TORCH, _PYG, "<frozen"), (_OURS, _TORCH)):
        for file, line in places:
            if not file.startswith(skipped) and not file.endswith("contextlib.py"):
                return f"{file}:{line}"
    return "its forward"


def label(module: nn.Module, names: dict[int, str]) -> str:
    name, kind = names.get(id(module)), type(module).__name__
    return f"{name} ({kind})" if name else kind


def name_of(function: Any) -> str:
    """Of one of torch's functions, methods or properties."""
    name = getattr(function, "__name__", "a call")
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def names_in(model: nn.Module) -> dict[int, str]:
    return {id(module): name for name, module in model.named_modules()}


def table(notes: Iterable[Note], names: dict[int, str]) -> str:
    def share(part: int | None, whole: int | None) -> str:
        return "all" if whole is None else f"{int(part or 0):,} of {int(whole):,}"

    lines = [("Layer", "Rows", "Edges", "")]
    for note in notes:
        remark = f"whole: {note.why}" if note.why else "" if note.rows else "skipped"
        counts = share(note.rows, note.all_rows), share(note.edges, note.all_edges)
        lines.append((label(note.layer, names), *counts, remark))
    name, rows, edges = (max(len(line[column]) for line in lines) for column in range(3))
    return "\n".join(
        f"{a:<{name}}  {b:>{rows}}  {c:>{edges}}  {remark}".rstrip() for a, b, c, remark in lines
    )
