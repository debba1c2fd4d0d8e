"""Time the layer kernels on a GPU against torch's own operators and torch.compile.

Each time is that of a forward and a backward pass. A kernel is checked before it is timed.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness import options as arguments
from benchmarks.harness import train_steps
from benchmarks.harness.environment import environment
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import Contender, epochs, time_in_turns
from gpusample.backends.select import choose_device
from gpusample.cli.options import at_least
from gpusample.nn.operators.activation import ActivationOptions, activate
from gpusample.nn.operators.sums import edge_dots, sum_rows

_SOURCES, _TARGETS, _FANOUT, _WIDTH, _HEADS, _RATE = 400_000, 100_000, 10, 256, 4, 0.5
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}  # relative to the largest value
_TURN_SHARE = 1 / 3  # of the usual turn, since a pass is far shorter than an epoch
OURS, TORCH, COMPILED = "gpusample", "torch", "torch.compile"
Function = Callable[..., Tensor]


class _Operation(NamedTuple):
    """One job of a layer, through the kernels and as PyG's layers do it."""

    name: str
    shapes: list[tuple[int, int]]  # of the inputs, which all get a gradient
    ours: Function
    plain: Function
    truth: Function | None = None  # stands in for `plain` in the check, if that is random


def _operations(count: int, rows: int, device: torch.device) -> list[_Operation]:
    targets = torch.arange(rows * _FANOUT, device=device) // _FANOUT
    sources = torch.randint(count, targets.shape, device=device)

    def mean(x: Tensor) -> Tensor:
        degrees = x.new_zeros(rows).index_add_(0, targets, x.new_ones(len(targets)))
        total = x.new_zeros(rows, _WIDTH).index_add_(0, targets, x.index_select(0, sources))
        return total / degrees.clamp(min=1)[:, None]

    def weighted(x: Tensor, weights: Tensor) -> Tensor:
        messages = x.index_select(0, sources).unflatten(1, (_HEADS, -1)) * weights[:, :, None]
        return x.new_zeros(rows, _WIDTH).index_add_(0, targets, messages.flatten(1))

    def dots(x: Tensor, y: Tensor) -> Tensor:
        products = x.index_select(0, sources) * y.index_select(0, targets)
        return products.unflatten(1, (_HEADS, -1)).sum(2)

    def under_the_cpu_mask(x: Tensor) -> Tensor:
        return x.relu() * activate(torch.ones(x.shape), False, _RATE, ActivationOptions()).to(x)

    of_sources, of_targets = (count, _WIDTH), (rows, _WIDTH)
    return [
        _Operation(
            "mean", [of_sources], lambda x: sum_rows(x, sources, targets, rows, None, True), mean
        ),
        _Operation(
            "ReLU and dropout",
            [of_targets],
            lambda x: activate(x, True, _RATE, ActivationOptions()),
            lambda x: functional.dropout(x.relu(), _RATE),
            under_the_cpu_mask,
        ),
        _Operation(
            f"weighted sum with {_HEADS} heads",
            [of_sources, (len(targets), _HEADS)],
            lambda x, weights: sum_rows(x, sources, targets, rows, weights, False),
            weighted,
        ),
        _Operation(
            f"edge dot products with {_HEADS} heads",
            [of_sources, of_targets],
            lambda x, y: edge_dots(x, sources, y, targets, _HEADS).to(x.dtype),
            dots,
        ),
    ]


def run(options: Options, report: Report) -> None:
    """Time the layer kernels on a GPU against torch's own operators and torch.compile."""
    count, rows = options.scaled(_SOURCES, 16), options.scaled(_TARGETS, 8)
    report.describe(
        f"{rows:,} targets with {_FANOUT} random edges each, from {count:,} sources of width "
        f"{_WIDTH}. A time is that of both passes."
    )
    operations = _operations(count, rows, options.device)
    for dtype in _TOLERANCES:
        for operation in operations:
            key = f"{operation.name}, {str(dtype).removeprefix('torch.')}"
            with report.section(key, key[0].upper() + key[1:]) as section:
                _time(section, operation, dtype, options)


def _time(section: Section, operation: _Operation, dtype: torch.dtype, options: Options) -> None:
    like = functools.partial(torch.randn, dtype=dtype, device=options.device)
    inputs = [like(shape).requires_grad_() for shape in operation.shapes]
    upstream = like(operation.ours(*inputs).shape)
    _check(operation, inputs, upstream)
    functions = {OURS: operation.ours, TORCH: operation.plain}
    if train_steps.can_compile():
        with section.catching_errors(COMPILED):
            compiled = torch.compile(operation.plain, fullgraph=True, dynamic=False)
            _both_passes(compiled, inputs, upstream)
            functions[COMPILED] = compiled
    else:
        section.missing[COMPILED] = "It needs the package triton, and a GPU that Triton supports."

    def contender(name: str) -> Contender:
        def step(_: object) -> None:
            _both_passes(functions[name], inputs, upstream)

        return Contender(name, lambda: epochs([None]), options.device, step=step)

    brief = replace(options, seconds=options.seconds * _TURN_SHARE)
    times = time_in_turns([*map(contender, functions)], brief)
    for name, milliseconds in zip(functions, times, strict=True):
        section.add(name, milliseconds, "ms")
    section.baseline = TORCH
    for rival in (TORCH, COMPILED):
        section.at_least(f"As fast as {rival}", section.ratio(rival, OURS), 1)


def _both_passes(function: Function, inputs: list[Tensor], upstream: Tensor) -> list[Tensor]:
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, upstream)]


def _check(operation: _Operation, inputs: list[Tensor], upstream: Tensor) -> None:
    """Raise unless the kernels' output and gradients are those of torch in float32."""
    torch.manual_seed(0)
    found = _both_passes(operation.ours, inputs, upstream)
    torch.manual_seed(0)
    widened = [own.detach().float().requires_grad_() for own in inputs]
    truth = _both_passes(operation.truth or operation.plain, widened, upstream.float())
    for place, (own, exact) in enumerate(zip(found, truth, strict=True)):
        error = float((own - exact).abs().max() / exact.abs().max())
        if not error <= _TOLERANCES[upstream.dtype]:
            name = "a gradient" if place else "the output"
            raise RuntimeError(f"against torch, {name} has an error of {error:.2g}")


def main(argv: Sequence[str] | None = None) -> int:
    """Write layers.md and layers.json, and return 1 if a kernel is wrong or a rival fails."""
    parser = argparse.ArgumentParser(f"python -m {__package__}.layer_times", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default="reports", metavar="DIR", help="default: %(default)s")
    add("--scale", type=arguments.scale, default=1.0, help="shrinks the graph (default: 1)")
    add("--rounds", type=at_least(1), default=3, help="turns for each contender (default: 3)")
    add("--seconds", type=arguments.seconds, default=0.3, help="for three turns (default: 0.3)")
    arguments.add_inputs(parser)  # gpu_check passes these to every stage
    args = parser.parse_args(argv)
    try:
        device = choose_device("cuda").device
        args.out.mkdir(parents=True, exist_ok=True)
    except (RuntimeError, ImportError, OSError) as error:
        parser.error(str(error))
    torch.cuda.set_device(device)
    report = Report("layers", args.out, environment(device) | {"options": {"scale": args.scale}})
    run(Options(args.scale, args.root, False, device, args.rounds, args.seconds, 1, ()), report)
    return 1 if any(section.error for section in report.sections) else 0


if __name__ == "__main__":
    sys.exit(main())
