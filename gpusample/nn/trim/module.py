"""`trim`, and the module that it returns."""

import functools
import inspect
import uuid
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.data import Data, HeteroData

from gpusample.core.reporting import warn_once
from gpusample.nn.arguments import default_arguments
from gpusample.nn.operators.buffers import Buffers
from gpusample.nn.tracing.lines import format_line, line_of, names_in
from gpusample.nn.tracing.nodes import Untraceable
from gpusample.nn.tracing.tensors import find_nested, map_nested
from gpusample.nn.trim import compiled
from gpusample.nn.trim.call import ModelCall, run_trimmed
from gpusample.nn.trim.compiled import StateWatch
from gpusample.nn.trim.layout import BatchLayout
from gpusample.nn.trim.report import Report, percent
from gpusample.pyg.private import raw_stores
from gpusample.pyg.values import describe_value
from gpusample.storage.other_stores import Deferred

_BATCHES = (Data, HeteroData)
_MOST = 0.5  # the share of the work above which the user is told of `exact=False`


def trim(model: nn.Module, exact: bool = True) -> "Trimmed":
    """Return a module that gives the model's output on a batch's seeds, and skips unneeded rows.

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
        self._report: Report | None = None
        self._inexact_shares: dict[bool, float | None] = {}  # of the first call in each mode
        self._pool = Buffers()
        self.watches: list[StateWatch] = []  # the state that each compiled step was made for
        compiled.register(self._key, self)

    def forward(self, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Return the model's output on the batch's seeds. Any other arguments are the model's.

        With none, or only keywords, its parameters get the batch's fields of their names.
        """
        if not isinstance(batch, _BATCHES):
            raise TypeError(
                "a trimmed model takes the batch first, as in fast(batch) or "
                f"fast(batch, batch.x, batch.edge_index), not {describe_value(batch)}"
            )
        if torch.compiler.is_dynamo_compiling():
            return compiled.forward(self._key, self._model, batch, args, kwargs)
        return self._call_eagerly(self._model, batch, args, kwargs)

    def _call_eagerly(
        self, function: Any, batch: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        stores = raw_stores(batch)
        held = (value for fields in stores.values() for value in fields.values())
        # Every field is asked, since `n_id` may be on the host.
        on_gpu = any(isinstance(value, Tensor) and value.is_cuda for value in held)
        fixed = on_gpu and torch.cuda.is_current_stream_capturing()
        for deferred in find_nested(stores, Deferred) if fixed else ():
            deferred.forget()  # what a warm-up has gathered would stay the same in every replay
        return _tied(self.run(function, batch, args, kwargs, fixed), self)

    @torch.compiler.disable
    def run(
        self, function: Any, batch: Any, args: tuple[Any, ...], kwargs: dict[str, Any], fixed: bool
    ) -> Any:
        """Call the model or one of its methods. With `fixed`, the host cannot wait for a GPU."""
        model, stores = self._model, raw_stores(batch)
        layout, name = BatchLayout(stores, fixed), type(model).__name__
        if not args:
            args, kwargs = default_arguments(function, stores, batch, kwargs)
        mode = model.training
        surveys = self._exact and not fixed and mode not in self._inexact_shares
        self._pool.begin_call()
        call = ModelCall(model, function, layout, args, kwargs)
        try:
            result = run_trimmed(call, self._exact, None if fixed else self._pool, surveys)
        except Untraceable as error:
            raise RuntimeError(
                f"trim cannot trace {name} at {format_line(line_of(error))}: {error}. "
                "Wrap such code in an autograd.Function or a torch.library operator, or call the "
                "model itself and keep the seeds' rows"
            ) from error
        out, self._report, self.kept_a_tensor, inexact = result
        if surveys:
            self._inexact_shares[mode] = inexact
            if inexact is not None and inexact <= _MOST < self._report.share:
                warn_once(
                    f"trim does {percent(self._report.share)} of the work of {name}, because a "
                    "norm or a global attention needs all rows. trim(model, exact=False) would do "
                    f"about {percent(inexact)}, with statistics from the rows that are kept."
                )
        return out

    def describe(self) -> str:
        """Return the last batch's rows by layer, its share of the work and its costliest line."""
        if self._report is None:
            return f"{type(self._model).__name__} has not been given a batch yet."
        inexact = self._inexact_shares.get(self._model.training)
        return self._report.text(names_in(self._model), inexact)

    def __getattr__(self, name: str) -> Any:
        """Return the model's attribute. A method that is given a batch first is trimmed too."""
        value = getattr(vars(self)["_model"], name)
        if not inspect.ismethod(value):
            return value

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            if args and isinstance(args[0], _BATCHES) and _has_seeds(args[0]):
                return self._call_eagerly(value, args[0], args[1:], kwargs)
            return value(*args, **kwargs)

        return method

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
        if recurse:  # a model's own `_apply` may lack that parameter
            self._model._apply(fn)
        else:
            self._model._apply(fn, recurse)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._model._load_from_state_dict(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return trim, (self._model, self._exact)


def _has_seeds(batch: Any) -> bool:
    return any("input_id" in own or "batch_size" in own for own in raw_stores(batch).values())


def _tied(out: Any, module: nn.Module) -> Any:
    """Under DDP, which waits for every parameter's gradient, tie the output to them all."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    if wrapper is None or wrapper.find_unused_parameters or not torch.is_grad_enabled():
        return out
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    return map_nested(out, Tensor, lambda t: _Tie.apply(t, *weights) if t.requires_grad else t)


class _Tie(torch.autograd.Function):
    """A copy of a tensor, whose backward pass visits some parameters and gives them nothing."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *weights: Tensor) -> Tensor:
        ctx.count = len(weights)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.count
