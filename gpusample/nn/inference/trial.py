"""Tries each layer on a small graph, whole and in batches, before any real work.

The trial measures the layer, and refuses one that fails on a batch or gives another result there.
Passing it is not enough: a layer is accepted only once `proof.py` has shown that it is local.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from gpusample.core.graph import CPU, Relation, Shape
from gpusample.nn.inference.graph import sample_rows
from gpusample.nn.inference.layers import (
    FACTORS,
    TARGETS,
    GraphLayer,
    Neighborhoods,
    Reader,
    RowLayer,
    degree_factors,
    in_pieces,
    modes_of,
)
from gpusample.nn.inference.passes import Input, Key, LayerPass, modules_of
from gpusample.nn.inference.proof import prove_graph_layer, prove_row_layer
from gpusample.nn.tracing.layers import ON_PAIRS
from gpusample.nn.tracing.modules import Undo, switched
from gpusample.nn.tracing.nodes import Untraceable
from gpusample.pyg.values import describe_value

NODES = 41
_DEGREES = (13, 0, 3, 2, 1, *(2, 4, 1, 3, 6, 2) * 6)  # node 0 is the hub
EDGES = sum(_DEGREES)
_BATCHES = [range(*ends) for ends in itertools.pairwise((0, 1, 2, 5, NODES))]
_PIECE = 4  # leaves one edge for the hub's last piece, so that a use of its degree shows


class Checked(NamedTuple):
    """A step that has passed the trial, with what was measured on the way."""

    step: LayerPass
    sample: Tensor  # rows like those of its output
    row_bytes: int  # of the widest tensor that it makes per node or edge


def _plain_arithmetic() -> contextlib.AbstractContextManager[None]:
    """Turns off cuDNN and oneDNN, which may use TF32 or bfloat16 for some shapes and not others.

    cuDNN does so by default. Allowing for that instead would let inexact layers through.
    """
    return switched(_disable, [torch.backends.cudnn, torch.backends.mkldnn])


def _disable(library: Any) -> Undo:
    enabled, library.enabled = library.enabled, False
    return lambda: setattr(library, "enabled", enabled)


class Trial:
    """A small random graph, with a hub, on which layers are tried."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        """`shape` is that of the whole graph."""
        self._shape = shape
        self._device, self._generator = device, torch.Generator().manual_seed(0)
        degrees = torch.tensor(_DEGREES, device=CPU)
        offsets = torch.cat([degrees.new_zeros(1), degrees.cumsum(0)])
        sources = torch.randint(1, NODES, (EDGES,), generator=self._generator, device=CPU)
        sources[[1, 2, 5, 13]] = torch.tensor([7, 7, 0, 2], device=CPU)  # a repeat and two loops
        self._relation = Relation(offsets, sources, torch.arange(EDGES, device=CPU), 1, _DEGREES[0])
        self._edge_index = torch.stack([sources, torch.repeat_interleave(degrees)]).to(device)

    def check(self, steps: list[LayerPass]) -> list[Checked]:
        """Tries the steps in order, and refuses any inexact one."""
        with _plain_arithmetic():
            return self._check(steps)

    def _check(self, steps: list[LayerPass]) -> list[Checked]:
        checked: list[Checked] = []

        def like(key: Key, count: int = NODES) -> Tensor:
            if isinstance(key, Input):
                return sample_rows(key.value, count).to(self._device)
            return checked[key].sample[torch.arange(count, device=self._device) % NODES]

        for step in steps:
            layer, x = step.layer, like(step.inputs["x"])
            widths = [_row_bytes(x)]
            if layer:
                rest = {key: like(step.inputs[key], EDGES) for key in layer.keys}
                rest |= {TARGETS: like(step.inputs[TARGETS])} if TARGETS in step.inputs else {}
                widths += map(_row_bytes, rest.values())
                source, target = self._shape.ends[step.relation]
                with _watching(layer, widths), modes_of(layer):
                    layer, out = self._graph_layer(layer, x, rest, source != target)
                layer, x = self._proven(layer, {"x": x, **rest}, step.relation), out
            for part in step.after:
                earlier = [like(key) for key in part.reads]
                with _watching(part, widths), modes_of(part):
                    given, x = x, self._row_layer(part, x, earlier)
                if part.modes is None:
                    with _proving(part):
                        prove_row_layer(part, [given, *earlier], step.rows)
                widths += [_row_bytes(x) * (1 + len(earlier)), sum(map(_row_bytes, earlier))]
            step = dataclasses.replace(step, layer=layer)
            checked.append(Checked(step, x, max(*widths, _row_bytes(x))))
        return checked

    def _proven(self, layer: GraphLayer, like: dict[str, Tensor], relation: int) -> GraphLayer:
        """The layer, with no shortcut that only the trial's values speak for."""
        (source, target), nodes = self._shape.ends[relation], self._shape.num_nodes
        sizes = nodes[source], nodes[target], self._shape.num_edges[relation]
        with _proving(layer):
            simple = prove_graph_layer(layer, like, sizes, source != target)
        return dataclasses.replace(layer, piecewise=layer.piecewise and simple)

    def _row_layer(self, layer: RowLayer, like: Tensor, earlier: list[Tensor]) -> Tensor:
        def run(x: Tensor, rows: range = range(NODES)) -> Tensor:
            return layer.function(*(t[rows.start : rows.stop].clone() for t in (x, *earlier)))

        x, whole = self._whole(layer, run, like)
        if not _agrees(lambda: torch.cat([run(x, rows) for rows in _BATCHES]), whole):
            raise _refusal(
                layer,
                "a node's output is random or depends on other nodes, as with statistics over "
                "the graph. BatchNorm with running statistics and LayerNorm(mode='node') are exact",
            )
        return whole

    def _graph_layer(
        self, layer: GraphLayer, like: Tensor, rest: dict[str, Tensor], distinct: bool
    ) -> tuple[GraphLayer, Tensor]:
        for module in modules_of(layer.function):  # before a call can fill the cache
            if isinstance(module, MessagePassing) and getattr(module, "cached", False):
                raise _refusal(layer, "it reuses the first graph that it sees. Set cached=False")
        if getattr(layer.function, "flow", None) == "target_to_source":
            raise _refusal(
                layer, "its flow is 'target_to_source'. Use the default flow and flip edge_index"
            )
        edges = {key: self._random(rest[key], torch.rand) for key in layer.keys}
        own = self._random(rest[TARGETS], torch.rand) if TARGETS in rest else None

        def run(x: Tensor) -> Tensor:
            given = x.clone() if own is None else (x.clone(), own.clone())
            return layer.function(given, self._edge_index, **edges)

        x, whole = self._whole(layer, run, like)
        readers: dict[str, Reader] = {key: rows.__getitem__ for key, rows in edges.items()}
        nodes: dict[str, Reader] = {"x": x.__getitem__}
        targets = None if own is None else own.__getitem__
        graph = Neighborhoods(self._relation, nodes, readers, self._device, targets, distinct)
        if layer.loop_weight is not None:
            factors = degree_factors(graph, layer.loop_weight, EDGES, self._device)
            graph.nodes[FACTORS] = factors.__getitem__

        def in_batches(way: GraphLayer) -> Tensor:
            return torch.cat([way(graph.whole(nodes, EDGES, self._device)) for nodes in _BATCHES])

        found = dataclasses.replace(layer, bipartite=True)
        forward = getattr(type(layer.function), "forward", None)
        takes_pairs = any(forward is kind.forward for kind in ON_PAIRS)  # type: ignore[attr-defined]
        if not (exact := takes_pairs and _agrees(lambda: in_batches(found), whole)):
            with _explaining(layer, "on a part of a trial graph, such as one node with no edges"):
                found, out = layer, in_batches(layer)
            exact = _agrees(lambda: out, whole)
        if not exact:
            raise _refusal(
                layer,
                "a node's output depends on more than its own in-edges and their sources, as with "
                "several hops, the sources' degrees or statistics over the graph. Use layers of "
                "one hop, or run it on the whole graph",
            )
        piecewise = _agrees(lambda: in_pieces(found, graph.pieces(0, _PIECE)), whole[:1])
        return dataclasses.replace(found, piecewise=piecewise), whole

    def _whole(
        self, layer: GraphLayer | RowLayer, run: Callable[[Tensor], Tensor], like: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A fresh input, since earlier layers may have made the rows alike, and its output."""
        for draw in (torch.randn, torch.rand):  # some functions are for positive numbers only
            x = self._random(like, draw)
            with _explaining(layer, f"on a trial graph with x of {describe_value(x)}"):
                out = run(x)
            if not isinstance(out, Tensor) or out.shape[:1] != (NODES,):
                raise _refusal(layer, "it does not return a tensor with one row per node")
            if bool(out.isfinite().all()):
                break
        return x, out

    def _random(self, like: Tensor, draw: Callable[..., Tensor]) -> Tensor:
        """Random values shaped as `like`. Integers keep their own, since they may be indices."""
        if like.is_floating_point():
            like = draw(like.shape, generator=self._generator, device=CPU).to(like.dtype)
        return like.to(self._device)


@contextlib.contextmanager
def _proving(layer: GraphLayer | RowLayer) -> Iterator[None]:
    try:
        yield
    except Untraceable as error:
        raise _refusal(
            layer, f"{error}. Use operations of one hop, or run it on the whole graph"
        ) from error


@contextlib.contextmanager
def _explaining(layer: GraphLayer | RowLayer, where: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise _refusal(
            layer,
            f"it fails {where} ({error}). A layer must take (x), or (x, edge_index) and edge "
            "attributes of data, for any number of nodes and edges",
        ) from error


def _agrees(compute: Callable[[], Tensor], expected: Tensor) -> bool:
    """Whether `compute` gives `expected`, to half the digits in use. An error is a no."""
    try:
        out = compute()
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False
    if out.shape != expected.shape:
        return False
    if not (expected.is_floating_point() and expected.numel()):
        return torch.equal(out, expected)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    tolerance = scale * math.sqrt(_precision(expected))
    return torch.allclose(out.to(expected.dtype), expected, 0, tolerance, equal_nan=True)


def _precision(out: Tensor) -> float:
    """The epsilon of the coarsest arithmetic that may have gone into `out`."""
    dtypes = [out.dtype]
    if torch.is_autocast_enabled(out.device.type):
        dtypes.append(torch.get_autocast_dtype(out.device.type))
    if out.is_cuda and out.dtype == torch.float32:
        matmul = torch.backends.cuda.matmul
        precision = getattr(matmul, "fp32_precision", None)  # the old flag may raise beside it
        if precision == "tf32" if precision else matmul.allow_tf32:
            dtypes.append(torch.float16)  # which has as many digits
    return max(torch.finfo(dtype).eps for dtype in dtypes)


@contextlib.contextmanager
def _watching(layer: GraphLayer | RowLayer, widths: list[int]) -> Iterator[None]:
    """Notes how wide the layer's inner tensors are, and undoes what a refused layer has cached."""

    def note(module: object, inputs: tuple[object, ...], out: object) -> None:
        widths.extend(_row_bytes(t) for t in (*inputs, out) if _has_rows(t))

    modules = modules_of(layer.function)
    saved = [dict(vars(module)) for module in modules]
    with contextlib.ExitStack() as stack:
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(note))
            if isinstance(module, MessagePassing):
                stack.enter_context(module.register_message_forward_hook(note))
        try:
            yield
        except ValueError:
            for module, attributes in zip(modules, saved, strict=True):
                attributes.pop("forward", None)  # another thread may have been intercepting it
                vars(module).update(attributes)
            raise


def _has_rows(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dim() > 1 and value.is_floating_point()


def _row_bytes(rows: Tensor) -> int:
    return math.prod(rows.shape[1:]) * rows.itemsize


def _refusal(layer: GraphLayer | RowLayer, reason: str) -> ValueError:
    return ValueError(f"layer-wise inference cannot be exact for {layer.name}: {reason}.")
