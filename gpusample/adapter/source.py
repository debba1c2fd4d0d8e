"""A loader's data as it was read under one set of arguments, and the engine that follows it."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gpusample.adapter import sizes
from gpusample.adapter.attributes import Attributes, read_attributes
from gpusample.adapter.batches import Assembler
from gpusample.adapter.indexed import IndexedGraph
from gpusample.adapter.inputs import ONE_TYPE
from gpusample.adapter.levels import Levels
from gpusample.adapter.rows import read_rows
from gpusample.adapter.sampler_output import transformed
from gpusample.adapter.settings import Settings
from gpusample.adapter.structure import GraphData, unwrapped
from gpusample.core.reporting import warn_once
from gpusample.core.seeds import MixedSeeds, Run
from gpusample.engine import report
from gpusample.engine.cursor import Cursor
from gpusample.engine.engine import Engine
from gpusample.engine.fingerprint import Fingerprint, fingerprint
from gpusample.engine.late import Rewrite
from gpusample.engine.renewal import Renewal, extended_relations
from gpusample.engine.request import Fanouts, Request
from gpusample.engine.schedule import Epoch
from gpusample.features.attributes import Attribute

Transform = Callable[[Any], Any] | None


class Current(NamedTuple):
    """The engine for the data as it is now, and what turns its batches into PyG's."""

    engine: Engine
    assemble: Assembler
    rewrite: Rewrite | None

    def cursor(self, epoch: Epoch) -> Cursor[object]:
        return Cursor(self.engine, epoch, self.assemble, self.rewrite)


class Source:
    """The data under one set of arguments. Other attributes or fanouts get a new engine."""

    def __init__(
        self,
        graph: GraphData | IndexedGraph,
        settings: Settings,
        levels: Levels,
        live: set[str],
        earlier: Engine | None = None,
    ) -> None:
        """`live` names the attributes that are never copied. `earlier` may have things to reuse."""
        self.graph, self.settings, self.levels, self._live = graph, settings, levels, live
        self.engine = earlier
        self._signature: object = None
        self._fingerprint: Fingerprint = {}
        self._checked_size = 0  # of the largest batch that has been held against the limits
        self._checked_forms: dict[object, int] = {}  # the same, for seeds that runs bring
        self._lock = threading.RLock()
        self._attributes: Attributes | None = None  # as they were last read
        self._edited: set[str] = set()  # the attributes that were edited between two requests
        self._retired = False  # another has taken over, and only epochs under way still use it
        self._refused = False  # another has failed to, so the data may well be unreadable

    @property
    def _own_engine(self) -> Engine | None:
        return None if self._signature is None else self.engine

    def refresh(
        self, fanouts: Fanouts, transform: Transform, checked: Sequence[object] = ()
    ) -> Current:
        """`transform` is the user's `transform_sampler_output`.

        `checked` holds the stores that have just been compared with the data.
        """
        settings, structure = self.settings, self.settings.structure
        if transform is not None and settings.pad is not False:
            raise ValueError("pad cannot fix shapes that transform_sampler_output may change")
        if transform is not None and isinstance(settings.base.seeds, MixedSeeds):
            raise ValueError(f"transform_sampler_output {ONE_TYPE}: use transform")
        with self._lock:
            attributes = self._read_attributes()
            signature = fanouts, transform is None, attributes.signature()
            if not self.engine or signature != self._signature or self.engine.edited_attributes():
                request = settings.request(fanouts, attributes, rewritten=transform is not None)
                self._replace_engine(request, attributes, checked)
                self._signature = signature
            engine = self.engine
        assert engine
        rewrite = None
        if transform is not None:
            rewrite = functools.partial(transformed, transform, structure, settings.base.seeds)
        assemble = Assembler(
            structure, attributes.template, settings.inputs, settings.base.deferred
        )
        return Current(engine, assemble, rewrite)

    def take_over(
        self,
        old: "Source",
        fanouts: Fanouts,
        transform: Transform,
        nodes: object,
        let_go: Callable[[], None] = lambda: None,
    ) -> Current:
        """Makes the first engine, from the data as it is now and whatever the earlier one has.

        `nodes` is that of the user's `refresh`. Bad data is refused while `old` is whole. Its
        engine goes first only if memory is short, or so that rows can be written in place. The
        client must then `let_go` of that too.
        """
        structure = self.settings.structure
        rows = None if nodes is None else read_rows(nodes, structure)
        if self.graph is old.graph and self.levels is not old.levels:
            self.levels.expect(old.levels)
        attributes, _ = self._read_attributes(), self.settings.options.on_host
        if rows is not None:
            self.settings = self.settings.with_inputs_of(old.settings)
        request = self.settings.request(fanouts, attributes, rewritten=transform is not None)
        sizes.check_job(request, structure)
        renewal, self.engine = Renewal(self.engine, request, rows), None
        if not renewal.fits_beside:
            renewal.check_edges()
            let_go()
            with old._lock:
                old.engine = None
            renewal.upload_rows()
        current = self.refresh(fanouts, transform, renewal.kept)
        with old._lock:
            old.engine, old._retired = None, True
        return current

    @contextlib.contextmanager
    def standing_by(self) -> Iterator[None]:
        """For the making of a source that is to take over.

        If that fails, this one goes on with the data as it was, until it can be read again.
        """
        try:
            yield
        except BaseException:
            self._refused = True
            raise

    def follow(self, transform: Transform, cursor: Cursor[object]) -> Cursor[object]:
        """The same place in an epoch whose attributes have been edited.

        No copy can keep up with such edits, so those attributes are from now on read as PyG does.
        """
        device = cursor.engine.backend.device
        for attribute in cursor.engine.edited_attributes():
            if self._retired and attribute.read_again(live=False).is_placed(device):
                continue  # `take_over` has made a copy
            self._stop_copying(attribute, device)
        with self._lock:
            if self._retired:
                self.engine, self._signature = cursor.engine, ()
            current = self.refresh(cursor.engine.request.sampling.fanouts, transform)
            self.engine = None if self._retired else self.engine
        return current.cursor(cursor.epoch)

    def keep_up(self, engine: Engine) -> bool:
        """Prepare `refresh` to follow the data between requests. Return whether it can be read.

        An attribute that is edited a second time is from then on read where it lies.
        """
        with self._lock:
            try:
                self._read_attributes()
            except (ValueError, TypeError) as error:  # another thread may be growing the graph
                warn_once(f"the sampler goes on with the data as it was. {error}")
                return False
            for attribute in engine.edited_attributes():
                if attribute.name in self._edited:
                    self._stop_copying(attribute, engine.backend.device)
                self._edited.add(attribute.name)
            self.engine = engine
            return True

    def _stop_copying(self, attribute: Attribute, device: torch.device) -> None:
        self._live.add(attribute.name)
        if attribute.rows is not None and (home := attribute.rows.device) != device:
            warn_once(
                f"{attribute.name} is edited between batches, so each batch now fetches it from "
                f"{home}, which is slow. Keep it on {device}."
            )

    def check_size(self, request: Request, run: Run) -> None:
        """Holds a run's largest batch against the limits, unless one as large has passed."""
        if run.seeds:
            if run.seeds.count > self._checked_forms.get(form := run.seeds.form(), 0):
                sizes.check_batch(dataclasses.replace(request, seeds=run.seeds), run.positions)
                self._checked_forms[form] = run.seeds.count
            return
        batch = max(range(len(run)), key=run.size, default=None)
        if batch is not None and run.size(batch) > self._checked_size:
            sizes.check_batch(request, run.positions[run.bounds[batch] : run.bounds[batch + 1]])
            self._checked_size = run.size(batch)

    def fingerprint(self) -> Fingerprint:
        """That of the latest engine. It is empty if that is gone and was never asked for it."""
        with self._lock:
            if not self._fingerprint and (engine := self._own_engine):
                self._fingerprint = fingerprint(engine, self.settings.inputs.named_exclusions)
            return self._fingerprint

    def sampled_from(self) -> object:
        """Equal for two sources with the same nodes, edges, times, weights and count of inputs."""
        engine, base = self._own_engine, self.settings.base
        relations = engine.graph.relations if engine else ()
        sums = [{role: r.hashes for role, r in own.readings.items()} for own in relations]
        return base.shape, base.seeds.count, sums

    def _read_attributes(self) -> Attributes:
        """The data's, or those that were last read if the data has moved on without this."""
        last, settings = self._attributes, self.settings
        if not (last and self._retired):
            with contextlib.suppress(*(ValueError, TypeError) * bool(last and self._refused)):
                data = unwrapped(self.graph)
                found = read_attributes(
                    data, settings.structure, settings.reserved, self._live, self.levels
                )
                self._attributes, self._refused = found, False
                return found
        assert last
        return last.read_again(self._live)

    def _replace_engine(
        self, request: Request, attributes: Attributes, checked: Sequence[object]
    ) -> None:
        if not self._own_engine or self._own_engine.request.sampling != request.sampling:
            sizes.check_job(request, self.settings.structure)
            self._checked_forms = {}
            self._checked_size = request.planned_size * (request.schedule.sampler is None)
        old, kept = None, [*checked]
        if self.engine:  # the rest goes first, so that its memory is free for the plan
            old = self.engine.graph if self._own_engine else None
            versions = {edges.version for edges in request.edges}
            pairs = zip(self.engine.graph.relations, self.engine.request.edges, strict=True)
            kept += (relation for relation, edges in pairs if edges.version in versions)
            kept += self.engine.reusable_stores(attributes.parts)
            del pairs
            if not (old or versions <= {edges.version for edges in self.engine.request.edges}):
                kept += extended_relations(self.engine, request)
        self.engine = None
        self.engine, self._fingerprint = Engine(request, old, kept), {}
        if self.engine.footprint.placement.stepped_down:
            warn_once(report.step_down_message(self.engine))
