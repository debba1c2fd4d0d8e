"""Runs a forward pass on handles, which stand in for tensors that are not computed yet.

The model's own Python runs at every call, so its branches and attributes are always current. A
call that has a rule only makes a new node. Any other call first has all rows of its arguments
computed, so a missing rule costs only speed. Ids, masks and single numbers for each node or edge
are cheap, and are computed at once.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpusample.nn.tracing import queries, rules  # noqa: F401 (the import registers the rules)
from gpusample.nn.tracing.calls import Args, Call, Function, Kwargs, Operation, operation
from gpusample.nn.tracing.evaluate import Region
from gpusample.nn.tracing.handles import (
    NOT_EDITS,
    Aliases,
    Handle,
    alive,
    can_rewrite,
    move_to_a_copy,
    rewritten,
)
from gpusample.nn.tracing.indexes import Indexes
from gpusample.nn.tracing.lines import current_line
from gpusample.nn.tracing.nodes import Constant, Fill, Mixed, Node, Site, Untraceable, ancestry
from gpusample.nn.tracing.tensors import (
    UNSEEN,
    current_modes,
    find_nested,
    is_dense,
    is_same_size,
    like_sequence,
    map_nested,
    memory_of,
)

T = TypeVar("T")
Why = Callable[[], str]
_stopping = threading.RLock()


class Tracer(TorchFunctionMode):
    """One forward pass. Subclasses say how the rows of nodes are computed."""

    defers_mixing = True  # a norm in training or a global attention gets a node too
    splits_hubs = False  # a row's edges may come in pieces, so each reduction needs its own node
    device: torch.device | None = None  # that rows of real tensors are moved to when they are read

    def __init__(self, counts: Iterable[int], buffers: Callable[[], Iterable[Tensor]]) -> None:
        super().__init__()
        self.indexes = Indexes()
        self.is_paused = False  # the tracer's own code is running
        self.stopped = ""  # why nothing is put off any more
        self.layer: Any = None  # a record of the message-passing layer that is running
        self._region: Region | None = None
        self._in_foreign_code = False
        self._began_in_inference_mode = torch.is_inference_mode_enabled()
        self._buffers = buffers
        self._reference = weakref.ref(self)
        self._handles: list[weakref.ref[Handle]] = []
        self._constants: dict[tuple[int, int], weakref.ref[Node]] = {}
        self._counts: set[int] = set()
        self._symbolic_counts: list[int] = []
        self._read_memory: set[int] = set()  # all that nodes up to `_scanned` may still read
        self._shared_memory: set[int] = set()  # of the handles whose tensors the model has got
        self._scanned = -1.0
        for count in counts:
            self.add_count(count)

    def compute(self, nodes: Sequence[Node], why: Why) -> None:
        """Compute all rows of some nodes."""
        raise NotImplementedError

    def why(self, function: Function) -> str:
        """Name a call that needs all rows."""
        raise NotImplementedError

    def made(self, node: Node, function: Function) -> None:
        """React to a node that a rule has returned."""

    def origin_of(self, node: Node) -> object:
        """Return what a node's rows stand for, which a write into it does not change."""
        return None

    def run(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Make a call whose arguments are all computed."""
        return function(*args, **kwargs)

    def before_computing(self, nodes: Sequence[Node]) -> None:
        """React to the nodes that a call without a rule is about to get."""

    @property
    def defers(self) -> bool:
        return not (self.stopped or self._in_foreign_code)

    def add_count(self, count: int) -> None:
        if type(count) is int:
            self._counts.add(count)
        elif not self.is_count(count):
            self._symbolic_counts.append(count)

    def is_count(self, size: int) -> bool:
        if type(size) is int:
            return size in self._counts and size != 1
        return any(is_same_size(size, count) for count in self._symbolic_counts)

    def site(self) -> Site:
        return Site(current_line(), current_modes(), self._region, self.layer)

    def constant(self, tensor: Tensor, axis: int) -> Node:
        reference = self._constants.get((id(tensor), axis))
        if (node := reference() if reference else None) is None:
            node = Constant(Site(("", 0), current_modes()), tensor, axis, self.device)
            if self._shared_memory:
                node.is_shared = not self._shared_memory.isdisjoint(memory_of([tensor]))
            self._constants[id(tensor), axis] = weakref.ref(node)
        return node

    def handle(self, node: Node, aliases: Aliases | None = None) -> Handle:
        handle: Handle = Tensor._make_wrapper_subclass(Handle, (0,))  # type: ignore[assignment]
        handle.node, handle.tracer = node, self._reference
        (aliases or Aliases()).add(handle)
        self._handles.append(weakref.ref(handle))
        self.add_count(node.rows)
        return handle

    def held(self) -> list[Handle]:
        """Return the handles that something still holds."""
        handles = alive(self._handles)
        self._handles = [*map(weakref.ref, handles)]
        return handles

    def opened(self, item: Any, handles: list[Handle]) -> Any:
        """Return arguments with nodes in place of their handles, which are added to a list."""
        kind = type(item)
        if kind is Handle:
            if item.aliases.is_shared:
                return item.node.tensor
            if item.tracer is self._reference:
                handles.append(item)
                return item.node
        elif kind is tuple or kind is list:
            return kind([self.opened(part, handles) for part in item])
        elif kind is dict:
            return {key: self.opened(part, handles) for key, part in item.items()}
        elif isinstance(item, tuple) and kind is not torch.Size and find_nested(item, Handle):
            return like_sequence(item, self.opened([*item], handles))
        return item

    def quietly(self, function: Callable[..., T], *args: object) -> T:
        """Call a function with torch's calls let through."""
        before, self.is_paused = self.is_paused, True
        is_on_top = torch.overrides._get_current_function_mode() is self
        if is_on_top:  # which saves a few microseconds for each call
            torch.overrides._pop_mode()
        try:
            return function(*args)
        finally:
            self.is_paused = before
            if is_on_top:
                torch.overrides._push_mode(self)

    def force(self, nodes: Iterable[Node], why: Why) -> None:
        if missing := [node for node in nodes if not node.whole]:
            if torch.is_inference_mode_enabled() == self._began_in_inference_mode:
                self.quietly(self.compute, missing, why)
            else:  # the model's own inference mode would take the gradient from older nodes
                compute = torch.inference_mode(self._began_in_inference_mode)(self.compute)
                self.quietly(compute, missing, why)

    def real(self, item: Any, function: Function) -> Any:
        if not (nodes := find_nested(item, Node)):
            return item
        self.before_computing(nodes)
        self.force(nodes, lambda: self.why(function))
        return map_nested(item, Node, _tensor_of)

    def computed(self, item: Any, why: Why) -> Any:
        """Return `item` with whole tensors in place of its handles."""
        self.share(find_nested(item, Handle), why)
        return self.opened(item, [])

    def stop(self, why: str) -> None:
        """Compute all that the model holds, and let each later call run at once."""
        with _stopping:
            self.stopped = self.stopped or why
            self.share(self.held(), lambda: why)

    def share(self, handles: Iterable[Handle], why: Why) -> bool:
        """Make the tensors of some handles and their aliases whole, and views of the same memory.

        Returns whether that has replaced a view, which was of some rows only.
        """
        groups = {id(h.aliases): h.aliases for h in handles if h.tracer is self._reference}
        members = [h for group in groups.values() if not group.is_shared for h in group.handles()]
        views, bases = {}, {}
        for node in [handle.node for handle in members]:
            while node.is_view:
                views[node.number], node = node, node.inputs[0]
            bases[node.number] = node
        self.force(bases.values(), why)
        is_replaced = any(view.tensor is not None for view in views.values())
        for view in views.values():
            view.forget()
        for number in sorted(views):
            self.force([views[number]], why)
        for handle in members:
            handle.aliases.is_shared = True
        memory = self.quietly(memory_of, [handle.node.tensor for handle in members])
        self._read_memory |= memory
        self._shared_memory |= memory - {UNSEEN}
        return is_replaced

    @contextlib.contextmanager
    def checkpointed(self, preserve_rng_state: bool) -> Iterator[None]:
        outer = self._region
        self._region = outer or (Region(preserve_rng_state) if torch.is_grad_enabled() else None)
        try:
            yield
        finally:
            self._region = outer

    def run_foreign(self, reason: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Call code that may read, write or keep its arguments where the tracer cannot see it."""
        if handles := find_nested((args, kwargs), Handle):
            self.before_computing([handle.node for handle in handles])
        args, kwargs = self.computed((args, kwargs), lambda: reason)
        floats = [
            t for t in find_nested((args, kwargs), Tensor) if self.quietly(t.is_floating_point)
        ]
        self.quietly(self._before_writing, floats, lambda: reason)
        before, self._in_foreign_code = self._in_foreign_code, True
        try:
            return function(*args, **kwargs)
        finally:
            self._in_foreign_code = before

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if self.is_paused:
            return func(*args, **(kwargs or {}))
        self.is_paused = True
        try:
            return self._call(func, args, kwargs or {})
        finally:
            self.is_paused = False

    def _call(self, func: Function, given: Args, named: Kwargs) -> Any:
        own = operation(func)
        if own.name in queries.HARMLESS and given and type(given[0]) is not Handle and not named:
            return func(*given)
        handles: list[Handle] = []
        args, kwargs = self.opened(given, handles), named and self.opened(named, handles)
        if handles and (query := queries.QUERIES.get(own.name)):
            answer = query(func, given, args, kwargs)
            if type(answer) is queries.Instead:
                return self._call(*answer)
            if answer is not NotImplemented:
                return answer
        written = _written(own, func, given, named) if own.writes or named else ()
        if self.defers and (own.entry or own.out_of_place):
            result = self._put_off(own, func, args, kwargs, handles, written)
            if result is not None:
                return result
        if handles and own.name in queries.OF_THE_SHAPE and args and isinstance(args[0], Node):
            return self._call(*queries.without_rows(func, args, kwargs))
        if written and handles and own.name not in NOT_EDITS:
            for handle in find_nested(written, Handle):
                move_to_a_copy(handle)
            args, kwargs = self.opened((given, named), [])
        return self._run_now(own, func, args, kwargs, handles, written)

    def _put_off(
        self,
        own: Operation,
        func: Function,
        args: Args,
        kwargs: Kwargs,
        handles: list[Handle],
        written: Args,
    ) -> Any:
        """Return the call's result without computing it, or None."""
        is_norm = func is F.batch_norm
        if written and not is_norm:
            if not (handles and written[0] is handles[0] and args and args[0] is handles[0].node):
                return None
            if not can_rewrite(handles[0]):
                return None
            func = own.out_of_place or func
            kwargs = {**kwargs, "inplace": False} if "inplace" in kwargs else kwargs
        entry, source = operation(func).entry, None
        if entry is None or kwargs.get("out") is not None:
            return None
        if all(type(h.node) is Fill and h.node.width == 1 for h in handles):
            wide = None if entry.starts is False else self._first_wide(args)
            if wide is None and not entry.starts:
                return None
            if wide is not None:
                source = wide.tensor
                args = map_nested(tuple(args), Tensor, lambda t: wide if t is source else t)
        if is_norm and written:
            self._before_writing(
                find_nested(self.real(written, func), Tensor), lambda: self.why(func)
            )
        call = Call(self, self.site(), func, args, kwargs)
        try:
            result = entry.rule(call)
        except (torch.OutOfMemoryError, Untraceable):
            raise
        except Exception:  # on all rows the call may work, or else fails as the model's would
            return None
        if result is None or (not self.defers_mixing and find_nested(result, Mixed)):
            return None
        if written and not is_norm:
            return self._rewritten(handles[0], result, call)
        if args and result is args[0]:
            return handles[0] if handles and handles[0].node is result else source
        if isinstance(result, Node):
            return self._handle_for(result, call, handles)
        return type(result)([part and self._handle_for(part, call, handles) for part in result])

    def _first_wide(self, args: Args) -> Node | None:
        """Return the first real tensor that seems to have features of nodes or edges."""
        for item in args:
            for part in item if type(item) is list or type(item) is tuple else (item,):
                if is_dense(part) and part.dim() > 1 and part.is_floating_point():
                    for axis, size in enumerate(part.shape[:-1]):
                        if self.is_count(size) and not is_same_size(part.size(-1), 0):
                            return self.constant(part, axis)
        return None

    def _handle_for(self, node: Node, call: Call, handles: list[Handle]) -> Handle:
        base = node
        while base.is_view and not any(handle.node is base for handle in handles):
            base = base.inputs[0]
        aliases = next((h.aliases for h in handles if h.node is base and base is not node), None)
        handle = self.handle(node, aliases)
        self.made(node, call.function)
        return handle

    def _rewritten(self, handle: Handle, result: Any, call: Call) -> Handle | None:
        """Let a handle stand for the result of an in-place call, which nothing else can see."""
        old = handle.node
        if result is old:
            return handle
        if not isinstance(result, Node) or type(result) is Mixed or result.is_view:
            return None
        if result.shape != old.shape or (old.sample.requires_grad and not call.site.modes[0]):
            return None
        if old.sample.requires_grad and not result.sample.requires_grad:  # as after `gt_`
            return None
        if result.sample.dtype != old.sample.dtype:
            if not torch.can_cast(result.sample.dtype, old.sample.dtype):
                return None
            result = call.other(Tensor.to, result, old.sample.dtype)
        if result.axis != old.axis:
            return None
        result.origin = self.origin_of(old)
        for other, node in rewritten(handle, result):
            other.node = node
            self.add_count(node.rows)
        self.made(result, call.function)
        return handle

    def _run_now(
        self,
        own: Operation,
        func: Function,
        args: Args,
        kwargs: Kwargs,
        handles: list[Handle],
        written: Args,
    ) -> Any:
        def why() -> str:
            return self.why(func)

        if handles:
            self.before_computing([handle.node for handle in handles])
        if written:
            self.share(
                handles if own.name in ("__set__", "set_") else find_nested(written, Handle), why
            )
            written = find_nested(self.opened(written, []), Tensor)
            if handles and torch.is_grad_enabled():  # or a fused step may save what is overwritten
                self._compute_readers(written, why)
        real_args, real_kwargs = self.real((args, kwargs), func) if handles else (args, kwargs)
        facts = self.indexes.before(own.name, real_args, real_kwargs)
        if written:
            self._before_writing(written, why)
            if self._region and any(t is buffer for buffer in self._buffers() for t in written):
                self._region.writes.append(functools.partial(func, *real_args, **real_kwargs))
        result = self.run(func, real_args, real_kwargs)
        if handles and not written:
            made = memory_of(
                find_nested([*result] if isinstance(result, tuple) else result, Tensor)
            )
            viewed = [h for h in handles if UNSEEN in made or made & memory_of([h.node.tensor])]
            if viewed and (moved := self._shared_through_a_view(viewed, why)):
                again = map_nested((args, kwargs), Node, lambda node: moved.get(node.number, node))
                result = self.run(func, *self.real(again, func))
        self.indexes.after(own.name, real_args, result, facts)
        if type(result) is int and own.name in ("__int__", "item"):
            self.add_count(result + 1)  # as in `int(index.max()) + 1`
        return result

    def _shared_through_a_view(self, handles: list[Handle], why: Why) -> dict[float, Node]:
        """Prepare some handles for writes through a view that the model is about to get.

        If the view has to be taken again, this returns their nodes by the numbers of the old ones.
        """
        nodes = {handle.node.number: handle for handle in handles}
        for handle in handles:
            move_to_a_copy(handle)
        is_moved = any(handle.node.number != number for number, handle in nodes.items())
        is_replaced = self.share(handles, why)
        return (
            {number: own.node for number, own in nodes.items()} if is_moved or is_replaced else {}
        )

    def _before_writing(self, tensors: Sequence[Tensor], why: Why) -> None:
        """Compute the readers of some tensors, and drop what is known about their contents."""
        self._compute_readers(tensors, why)
        for tensor in tensors:
            self.indexes.forget(tensor)
            for key in [key for key in self._constants if key[0] == id(tensor)]:
                del self._constants[key]

    def _compute_readers(self, tensors: Sequence[Tensor], why: Why) -> None:
        """Compute whatever would otherwise see the new contents of some tensors."""
        memory = memory_of(tensors)
        held = [handle.node for handle in self.held()]
        fresh = ancestry(held, after=self._scanned)
        for node in fresh:
            self._read_memory |= _memory_read_by(node)
        self._scanned = fresh[-1].number if fresh else self._scanned
        while memory & self._read_memory:  # a reader may be a view, which has readers of its own
            if not (readers := [n for n in ancestry(held) if memory & _memory_read_by(n)]):
                break
            self.force(readers, why)


def _tensor_of(node: Node) -> Tensor | None:
    return node.tensor


def _memory_read_by(node: Node) -> set[int]:
    return memory_of([*node.constants(), *(source.tensor for source in node.inputs)])


def _written(own: Operation, function: Function, args: Args, kwargs: Kwargs) -> Args:
    """Return the arguments that a call may write into."""
    if own.writes and "." in own.name:  # an operator, which may write into any
        return find_nested((args, kwargs), Tensor)
    if own.writes or kwargs.get("inplace"):
        return args[:1] or [*kwargs.values()][:1]
    if kwargs.get("out") is not None:
        return [kwargs["out"]]
    if function is F.embedding and kwargs.get("max_norm") is not None:
        return args[1:2]
    is_norm = function is F.batch_norm or function is F.instance_norm
    if is_norm and (kwargs.get("training") or kwargs.get("use_input_stats")):
        statistics = *args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")
        return [tensor for tensor in statistics if tensor is not None]
    return ()
