"""`trim`, and the module that it returns."""

import uuid
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.data import Data, HeteroData

from gpusample.adapter import pyg_private
from gpusample.adapter.values import describe_value
from gpusample.features.deferred import Deferred
from gpusample.nn import compiled, report
from gpusample.nn.arguments import default_arguments
from gpusample.nn.call import Call, run_trimmed
from gpusample.nn.layout import Layout
from gpusample.nn.values import Untraceable, found, mapped
from gpusample.nn.watch import Watch

_BATCHES = (Data, HeteroData)


def trim(model: nn.Module, exact: bool = True) -> "Trimmed":
    """A module that gives the model's output on a batch's seeds, and computes no other rows.

        fast = trim(model)
        out = fast(batch)  # model(batch.x, batch.edge_index)[: batch.batch_size]

    It has the model's own parameters, buffers and mode. Outputs and gradients equal the model's to
    rounding: whatever is not known to work row by row gets all rows. `fast.describe()` shows what
    each layer computed.

    Args:
        model: Any module. Wrap the result, and not the model, in `torch.compile` or DDP.
        exact: False lets batch norm and the like take their statistics from the rows that are
            kept, which is faster and gives other results.
    """
    if isinstance(model, DistributedDataParallel | Trimmed) or hasattr(model, "_orig_mod"):
        raise TypeError(
            f"trim takes the model itself, not a {type(model).__name__} around it: write "
            "DistributedDataParallel(trim(model)) or torch.compile(trim(model))"
        )
    if not isinstance(model, nn.Module):
        raise TypeError(f"trim takes a torch.nn.Module, not {describe_value(model)}")
    if not isinstance(exact, bool):
        raise TypeError(f"exact must be True or False, not {describe_value(exact)}")
    return Trimmed(model, exact)


class Trimmed(nn.Module):
    """A model that is called with a batch. Its `state_dict` has the model's own keys."""

    _model: nn.Module
    kept_a_tensor = False  # in the last call
    last_form: compiled.Form  # of its output, while it is being compiled
    batch_class: type  # of its batch, likewise

    def __init__(self, model: nn.Module, exact: bool) -> None:
        vars(self)["_model"], mode = model, model.training
        super().__init__()
        model.training = mode
        shared = "_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"
        vars(self).update({name: vars(model)[name] for name in shared})
        self._exact, self._key = exact, uuid.uuid4().hex
        self._notes: list[report.Note] | None = None
        self.watches: list[Watch] = []  # the state that each compiled step was made for
        compiled.register(self._key, self)

    def forward(self, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The model's output on the seeds. Any other arguments are the model's.

        With none, or only keywords, its parameters get the batch's fields of their names.
        """
        if not isinstance(batch, _BATCHES):
            raise TypeError(
                "a trimmed model takes the batch first, as in fast(batch) or "
                f"fast(batch, batch.x, batch.edge_index), not {describe_value(batch)}"
            )
        if torch.compiler.is_dynamo_compiling():
            return compiled.forward(self._key, self._model, batch, args, kwargs)
        stores = pyg_private.raw_stores(batch)
        held = (value for fields in stores.values() for value in fields.values())
        # Every field is asked, since `n_id` may be on the host.
        on_gpu = any(isinstance(value, Tensor) and value.is_cuda for value in held)
        fixed = on_gpu and torch.cuda.is_current_stream_capturing()
        for deferred in found(stores, Deferred) if fixed else ():
            deferred.forget()  # what a warm-up has gathered would stay the same in every replay
        return _tied(self.run(batch, args, kwargs, fixed), self)

    @torch.compiler.disable
    def run(self, batch: Any, args: tuple[Any, ...], kwargs: dict[str, Any], fixed: bool) -> Any:
        """One call. With `fixed`, it is being compiled or captured, and the host cannot wait."""
        model, stores = self._model, pyg_private.raw_stores(batch)
        layout = Layout(stores, fixed)
        if not args:
            args, kwargs = default_arguments(model, stores, batch, kwargs)
        call = Call(model, layout, args, kwargs)
        try:
            out, self._notes, self.kept_a_tensor = run_trimmed(call, self._exact)
        except Untraceable as error:
            raise RuntimeError(
                f"trim cannot trace {type(model).__name__} at {report.line_of(error)}: {error}. "
                "Wrap such code in an autograd.Function or a torch.library operator, or call the "
                "model itself and keep the seeds' rows"
            ) from error
        return out

    def describe(self) -> str:
        """Each layer's rows and edges in the last batch, and why any layer ran whole."""
        name = type(self._model).__name__
        if self._notes is None:
            return f"{name} has not been given a batch yet."
        return report.table(self._notes, report.names_in(self._model))

    @property
    def training(self) -> bool:  # type: ignore[override]
        return self._model.training

    @training.setter
    def training(self, mode: bool) -> None:
        self._model.training = mode

    def train(self, mode: bool = True) -> Self:
        self._model.train(mode)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._model._apply(fn) if recurse else self._model._apply(fn, recurse)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._model._load_from_state_dict(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return trim, (self._model, self._exact)


def _tied(out: Any, module: nn.Module) -> Any:
    """Under DDP, which waits for every parameter's gradient, ties the output to them all."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    if wrapper is None or wrapper.find_unused_parameters or not torch.is_grad_enabled():
        return out
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    return mapped(out, Tensor, lambda t: _Tie.apply(t, *weights) if t.requires_grad else t)


class _Tie(torch.autograd.Function):
    """A copy of a tensor, whose backward pass visits some parameters and gives them nothing."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *weights: Tensor) -> Tensor:
        ctx.count = len(weights)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.count
