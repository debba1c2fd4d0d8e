"""Stand-ins for what torch.cuda tells about device memory, under each of its allocators."""

from . import machine


def _memory(device, refused_by=()):
    """The memory table, and a device's index in it."""
    gpu = machine.current()
    if gpu.allocator in refused_by:
        raise RuntimeError(f"the {gpu.allocator} allocator does not yet support this")
    return gpu.memory, gpu.cuda_index(device)


def _statistics(device):
    return _memory(device, refused_by=["pluggable"])


def get_allocator_backend():
    return machine.current().allocator


def mem_get_info(device=None):
    memory, index = _memory(device)
    machine.current().contexts.add(index)
    return memory.available(index) - memory.idle(index), memory.capacity


def memory_allocated(device=None):
    memory, index = _statistics(device)
    return memory.used[index]


def memory_reserved(device=None):
    memory, index = _statistics(device)
    return memory.used[index] + memory.idle(index) + memory.captured[index]


def max_memory_allocated(device=None):
    memory, index = _statistics(device)
    return memory.peak[index]


def reset_peak_memory_stats(device=None):
    memory, index = _statistics(device)
    memory.peak[index] = memory.used[index]


def memory_snapshot():
    """One segment for each pool of each device. The ordinary pool's id is (0, 0)."""
    memory, _ = _memory(None, refused_by=["pluggable", "cudaMallocAsync"])
    return [
        {"device": index, "segment_pool_id": pool, "total_size": size, "allocated_size": used}
        for index, in_use in enumerate(memory.used)
        for pool, size, used in (
            ((0, 0), in_use + memory.idle(index), in_use),
            ((1, 0), memory.captured[index], 0),
        )
        if size
    ]


def set_per_process_memory_fraction(fraction, device=None):
    memory, index = _memory(device)
    if machine.current().allocator != "pluggable":  # which ignores it
        machine.current().contexts.add(index)
        memory.fractions[index] = fraction


def get_per_process_memory_fraction(device=None):
    memory, index = _statistics(device)
    machine.current().contexts.add(index)  # at worst: torch may ask the driver for the total
    return memory.fractions[index]


REPLACEMENTS = {
    function.__name__: function
    for function in (
        get_allocator_backend,
        mem_get_info,
        memory_allocated,
        memory_reserved,
        max_memory_allocated,
        reset_peak_memory_stats,
        memory_snapshot,
        set_per_process_memory_fraction,
        get_per_process_memory_fraction,
    )
}
