"""Whether compiled and captured training steps change a model as eager steps do."""

import copy
import itertools

import torch
from torch import nn
from torch_geometric.nn import GraphSAGE

from benchmarks.harness import contenders, graphs, model, train_steps
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report
from benchmarks.harness.timing import epochs
from benchmarks.harness.workload import Workload

_STEPS, _RATE = 24, 0.1
_TOLERANCE = 1e-2  # relative; the kinds of step add up in different orders, which can flip a ReLU


def run(options: Options, report: Report) -> None:
    """Check on a GPU that compiled and captured steps train as eager ones do."""
    expected = {}
    with report.section("eager", "Eager steps") as section:
        if not contenders.has_gpu(options, section):
            return
        workload = graphs.products(graphs.twin_folder(options))
        report.describe(workload)
        data, depth = workload.data, len(workload.fanouts)
        network = GraphSAGE(data.num_features, model.WIDTH["cuda"], depth, int(data.y.max()) + 1)
        first, *others = train_steps.available_steps(section.missing)
        expected = _train(first, network, workload, options)
        section.add("loss", expected["the losses"].tolist(), "in a step")
    if not expected:
        return
    for step_class in others:
        with report.section(step_class.name, f"The same steps, {step_class.name}") as section:
            found = _train(step_class, network, workload, options)
            errors = {k: float((found[k] - v).norm() / v.norm()) for k, v in expected.items()}
            for name, error in errors.items():
                if not error <= _TOLERANCE:
                    raise RuntimeError(f"against eager steps, the error in {name} is {error:.2%}")
            section.add("largest error", [100 * max(errors.values())], "%")


def _train(
    step_class: type[train_steps.Eager], initial: nn.Module, workload: Workload, options: Options
) -> dict[str, torch.Tensor]:
    """Return the losses and each parameter's change, which tells far more than early losses do.

    There is no dropout, and plain SGD, since Adam would enlarge the differences in rounding. The
    capture comes in mid-epoch, while the loader has batches in flight.
    """
    network = copy.deepcopy(initial).to(options.device)
    step = step_class(network, torch.optim.SGD(network.parameters(), _RATE))
    batches = epochs(step_class.loader(workload, options.device))
    losses = [step(batch).clone() for batch in itertools.islice(batches, options.scaled(_STEPS, 3))]
    results = {"the losses": torch.stack(losses).cpu()}
    for name, before in initial.state_dict().items():
        results[f"the change of {name}"] = network.state_dict()[name].cpu() - before
    return results
