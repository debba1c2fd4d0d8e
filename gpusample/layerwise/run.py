"""`inference`: reads a model as steps, tries them, and has them run."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gpusample.adapter.structure import data_device
from gpusample.backends.select import choose_device
from gpusample.core.reporting import progress_bar
from gpusample.engine import carry
from gpusample.layerwise.inputs import (
    Inputs,
    Layered,
    as_layered,
    of_layers,
    of_module,
    read_inputs,
)
from gpusample.layerwise.runner import Runner
from gpusample.layerwise.source import Source
from gpusample.layerwise.steps import (
    Input,
    Program,
    Step,
    device_of,
    evaluating,
    has_inner_layers,
    is_list,
    leaves,
    modules_of,
    read_steps,
    takes_edges,
)
from gpusample.layerwise.traced import trace
from gpusample.layerwise.trial import Checked, Trial
from gpusample.memory.placement import parse_budget
from gpusample.nn.arguments import WHOLE, parameters
from gpusample.nn.values import Untraceable, found, mapped


def inference(
    model: Any,
    data: Any,
    inputs: Sequence[str] | Mapping[str, str] | None = None,
    *,
    edge_attrs: Iterable[str] | None = None,
    memory_budget: int | str | None = None,
    progress: bool | None = None,
) -> Any:
    """The model's output on the whole graph in eval mode, one layer and batch at a time.

        predictions = inference(model, data).argmax(-1)

    That is `model(data.x, data.edge_index)`, or the same with dicts by type. It runs on the device
    of the model's parameters. The result has a row per node, and is on that device if it fits there
    and on the CPU otherwise. A layer or a line for which batches cannot be shown to give the full
    graph's result is refused, with a `ValueError` that names it.

    Args:
        model: A module, whose required parameters get the fields of their names as under `trim`.
            Or a list of layers: those with an `edge_index` argument pass messages, and other
            modules and functions are given the rows alone.
        data: A `Data` or `HeteroData` object, or a graph from `gpusample.load`.
        inputs: The names of the fields to pass, in order, or a dict from parameter to field. It is
            needed if an optional parameter, such as `edge_weight`, has the name of a field.
        edge_attrs: Another way to say that for fields that start with "edge_": those that layers
            get, if they have an argument of the same name.
        memory_budget: The device memory to use, in bytes or like "8GiB". None is most of what is
            free. On the CPU it bounds the batches only.
        progress: A bar. None shows it on a terminal or notebook after a second of work.
    """
    if inputs is not None and edge_attrs is not None:
        raise ValueError("inputs and edge_attrs both say which fields to pass: give only inputs")
    source, budget = Source(data, edge_attrs), parse_budget(memory_budget)
    given, modules = read_inputs(inputs, source.names), modules_of(model)
    choice = choose_device(device_of(modules), data_device(source.data))
    if choice.device.type == "cuda":
        carry.free_all()  # or it would count as taken

    with evaluating(modules):
        (steps, result), checked = _prepare(model, given, source, choice.device)
        if edge_attrs is not None and (unused := source.unread(_inputs(steps))):
            raise ValueError(f"edge_attrs names {unused}, which no layer takes: leave it out")
        numbers = [steps.index(step) for step in found(result, Step)]
        outputs: dict[int, Tensor] = {n: checked[n].sample[:0].clone() for n in numbers}
        if steps and any(source.shape.num_nodes):
            runner, edges = (
                Runner(source, checked, choice, budget, progress),
                source.shape.num_edges,
            )
            total = sum(step.rows + (edges[step.relation] if step.layer else 0) for step in steps)
            with progress_bar(progress, "Inference", total, "") as bar:
                outputs = runner.run(numbers, bar.update)
        return mapped(result, Step, lambda step: outputs[steps.index(step)])


def _inputs(steps: list[Step]) -> list[object]:
    return [key.value for step in steps for key in step.reads if isinstance(key, Input)]


def _prepare(
    model: Any, given: Inputs | None, source: Source, device: torch.device
) -> tuple[Program, list[Checked]]:
    """The model's steps, and the same after their trial."""

    def tried(program: Program) -> tuple[Program, list[Checked]]:
        for step in reversed(program.steps):
            if step.layer:
                source.check_matrix(step.layer, step.relation)
        return program, Trial(source.shape, device).check(program.steps)

    inputs, layered = _arguments(model, given, source)
    if layered and not has_inner_layers(model):
        return tried(read_steps(model, source, layered))
    try:
        return tried(trace(model, inputs, source, device))
    except (Untraceable, ValueError) as error:
        failure = error
    refusal = f"layer-wise inference cannot be exact for {type(model).__name__}:"
    if layered:
        try:  # it may still be exact as one layer
            return tried(read_steps(model, source, layered))
        except ValueError as error:
            refusal = f"{error} Nor can it be taken apart:"
    if isinstance(failure, Untraceable):
        raise ValueError(f"{refusal} {failure}.") from failure
    raise failure


def _arguments(
    model: Any, given: Inputs | None, source: Source
) -> tuple[Inputs | Layered, Layered | None]:
    """What the model is called with, and the same for `read_steps`, if that can take it."""
    parts = [part for _, part in leaves(model, "model")]
    if len(parts) == 1 and not _is_layer(parts[0], is_list(model), source.names):
        inputs = of_module(parts[0], given, source.names, source.edge_attrs)
        return inputs, None if source.typed else as_layered(parts[0], inputs)
    layered = of_layers(filter(takes_edges, parts), given, source.names, source.edge_attrs)
    return layered, None if source.typed else layered


def _is_layer(part: Any, listed: bool, fields: Collection[str]) -> bool:
    """Whether a lone part gets `x` whatever its first parameter's name, as those of a list do."""
    first = next(iter(parameters(part)), "").removesuffix("_dict")
    if first in WHOLE or has_inner_layers(part):
        return False
    return listed or (first not in fields and (first == "x" or not takes_edges(part)))
