"""The text of `describe()`, and of the warning that a loader is short of memory."""

import torch

from gpusample.core import tuning
from gpusample.core.reporting import format_bytes
from gpusample.engine.engine import Engine
from gpusample.engine.fetcher import fetched_ahead


def step_down_message(engine: Engine) -> str:
    """Return the warning that says what an engine gave up for lack of memory."""
    memory, device = engine.memory_plan, engine.backend.device
    placement = memory.placement
    hosted = [a.name for a, item in memory.items.items() if item in placement.hosted]
    if memory.graph_on_host:
        hosted.append("the graph")
    steps = [f"keeps {', '.join(hosted)} in host memory"] if hosted else []
    size = placement.group_size
    pace = "when it is asked for" if memory.prefetch == 0 else "at a time"
    noun = "batches" if size > 1 else "batch"
    steps.append(f"samples {size} {noun} {pace}")
    return (
        f"gpusample has too little memory on {device}, so it {' and '.join(steps)}. Batches are "
        "the same, but slower; loader.describe() shows the plan."
    )


def describe(engine: Engine) -> str:
    """Return the report on an engine's back end, and on what lives where."""
    device, reason = engine.config.choice
    memory, shape = engine.memory_plan, engine.graph.shape
    on_gpu, ahead = device.type == "cuda", memory.prefetch
    backend = f"CUDA on {device}, {torch.cuda.get_device_name(device)}" if on_gpu else "CPU, Numba"
    size = engine.buffer_sizes.group_size
    count = tuning.cpu_threads()
    threads = f"up to {count} threads" if count > 1 else "one thread"
    work = f"{size} at a time" if on_gpu else f"on {threads}"
    lines = [
        f"back end: {backend} ({reason})",
        f"graph: {sum(shape.num_nodes):,} nodes, {sum(shape.num_edges):,} edges; batches are made "
        + ("on demand" if ahead == 0 else f"ahead, {work}"),
    ]

    rows = [
        ("graph (CSR)", "host, pinned" if memory.graph_on_host else str(device), memory.graph.size)
    ]
    early = fetched_ahead(engine.config, ahead)
    for attribute, store in engine.stores.items():
        size = attribute.size(device) if attribute.rows is None else attribute.rows.nbytes
        where = f"{store.where}, fetched ahead" if attribute in early else store.where
        rows.append((attribute.name, where, size))
        if cache := store.cache:
            rate = cache.hit_rate()
            share = f"{len(cache.rows) / len(cache.places):.0%} of rows"
            hits = "" if rate is None else f", hit rate {rate:.1%}"
            size = cache.rows.nbytes + cache.places.nbytes
            rows.append((f"{attribute.name} cache", f"{device}, {share}{hits}", size))
    if on_gpu:
        where = f"{device}, measured" if memory.batch.max_edges else str(device)
        rows += [
            ("inputs", str(device), memory.inputs.size),
            ("workspace", where, memory.placement.workspace),
            ("batches", f"{device}, while iterating", memory.placement.batches),
        ]
    names, places = max(len(row[0]) for row in rows), max(len(row[1]) for row in rows)
    for name, where, size in rows:
        shown = format_bytes(size) if size else ""
        lines.append(f"  {name:<{names}}  {where:<{places}}  {shown:>10}".rstrip())
    if on_gpu:
        lines.append(f"limit: {format_bytes(memory.placement.limit)} of device memory")
    if padding := engine.writer.padding:
        lines.append(f"padded to: {padding.capacities} (by node type, then by edge type)")
    return "\n".join(lines)
