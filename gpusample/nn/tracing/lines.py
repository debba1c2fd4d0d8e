"""Finds the line of the user's model, and the module, that a message should name."""

import sys
import traceback
from types import FrameType

from torch import nn

Line = tuple[str, int]
_ENTRY = "_run_model"  # the function that calls a model; the lines above it are not the model's
_BELOW_MODELS = {"torch", "gpusample", "contextlib", "importlib"}
_LAYER_LIBRARIES = {"torch_geometric", "torch_scatter", "torch_sparse", "torch_frame", "pyg_lib"}
_GENERATED = ("_propagate", "_edge_updater")  # the ends of the names of modules that PyG writes
_SKIPPED, _OF_A_LIBRARY, _OF_THE_USER = range(1, 4)
_kinds: dict[str, int] = {}  # by file, since hashing a code object takes microseconds


def current_line() -> Line:
    """Return the innermost line of the user's that is running, or else the outermost of PyG's."""
    frame: FrameType | None = sys._getframe(1)
    line = "", 0
    while frame is not None:
        code = frame.f_code
        kind = _kinds.get(code.co_filename) or _kind(frame)
        if kind != _SKIPPED:
            line = code.co_filename, frame.f_lineno
        elif code.co_name == _ENTRY:
            break
        frame = None if kind == _OF_THE_USER else frame.f_back
    return line


def line_of(error: BaseException) -> Line:
    """Return the line at which an error was raised, chosen as by `current_line`."""
    frames = [*traceback.walk_tb(error.__traceback__)]
    own = [(frame, line) for frame, line in reversed(frames) if _kind(frame) == _OF_THE_USER]
    own += [(frame, line) for frame, line in frames if _kind(frame) == _OF_A_LIBRARY]
    return (own[0][0].f_code.co_filename, own[0][1]) if own else ("", 0)


def current_module() -> nn.Module | None:
    """Return the innermost module that is running."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == _ENTRY and _kind(frame) == _SKIPPED:
            break
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(owner, nn.Module):
            return owner
    return None


def format_line(line: Line) -> str:
    """Return a line as `file:number`, for a message."""
    return f"{line[0]}:{line[1]}" if line[0] else "its forward"


def module_label(module: nn.Module, names: dict[int, str]) -> str:
    """Return a module's name in its model, and its class."""
    name, kind = names.get(id(module)), type(module).__name__
    return f"{name} ({kind})" if name else kind


def names_in(model: nn.Module) -> dict[int, str]:
    """Return the name of each of a model's modules, by the module's `id`."""
    return {id(module): name for name, module in model.named_modules()}


def _kind(frame: FrameType) -> int:
    module = str(frame.f_globals.get("__name__"))
    package = module.partition(".")[0]
    if package in _BELOW_MODELS or module.endswith(_GENERATED):
        kind = _SKIPPED
    else:
        kind = _OF_A_LIBRARY if package in _LAYER_LIBRARIES else _OF_THE_USER
    _kinds[frame.f_code.co_filename] = kind
    return kind
