"""A stand-in for the part of nvidia-ml-py that reads free memory. It makes no context."""

from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

from . import machine

_state = SimpleNamespace(users=0)


class NVMLError(Exception):
    pass


def _machine():
    if not _state.users:
        raise NVMLError("Uninitialized")
    return machine.current()


def nvmlInit():
    _state.users += 1


def nvmlShutdown():
    _machine()
    _state.users -= 1


def nvmlDeviceGetCount():
    return len(_machine().uuids)


def nvmlDeviceGetHandleByIndex(index):
    """NVML ignores CUDA_VISIBLE_DEVICES, and its order need not be CUDA's: here it is reversed."""
    if not 0 <= index < nvmlDeviceGetCount():
        raise NVMLError("Invalid Argument")
    return SimpleNamespace(place=nvmlDeviceGetCount() - 1 - index)


def nvmlDeviceGetHandleByUUID(uuid):
    names = [f"GPU-{name}" for name in _machine().uuids]
    if uuid not in names:
        raise NVMLError("Not Found")
    return SimpleNamespace(place=names.index(uuid))


def nvmlDeviceGetMemoryInfo(handle):
    gpu = _machine()
    free = total = gpu.memory.capacity  # a device that CUDA does not see is idle
    if handle.place in gpu.visible:
        index = gpu.visible.index(handle.place)
        free = gpu.memory.available(index) - gpu.memory.idle(index)
    return SimpleNamespace(total=total, free=free, used=total - free)


_module = ModuleType("pynvml")
vars(_module).update(
    {name: value for name, value in globals().items() if name[:4].lower() == "nvml"}
)
_module.__spec__ = ModuleSpec("pynvml", None)
MODULES = {"pynvml": _module}
