"""Adds to a batch, as it is yielded, the attributes that the writer has left out.

The writer leaves out the attributes that no kernel can gather, that must be as current as possible,
or that are deferred.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpusample.backends import gpus
from gpusample.core.reporting import GATHER, WAIT, ranged
from gpusample.core.seeds import BatchList
from gpusample.engine.config import SamplerConfig
from gpusample.engine.writer import Batch, Fields
from gpusample.storage.attributes import Attribute, Role
from gpusample.storage.other_stores import BOUNDS, Deferred, read_cells
from gpusample.storage.stores import (
    DenseStore,
    FetchedStore,
    Place,
    Store,
    StoreMaker,
    as_bytes,
    await_host_reads,
    lend,
    start,
)

Rewrite = Callable[[Batch], Batch]


class FeatureFetcher:
    """The last stage of a batch: it adds the attributes that the writer has left out."""

    def __init__(self, config: SamplerConfig, on_yield: list[dict[str, Store]]) -> None:
        """Sort the stores that the writer leaves out, given by type, by how they are read."""
        types = len(config.shape.num_nodes)
        self._reads: list[tuple[int, str, Store, str, str]] = []
        self._ragged: list[tuple[int, str, Store]] = []
        self._whole: list[tuple[int, str, Tensor]] = []
        self._deferred: list[tuple[int, str, Store, Attribute]] = []
        for type_index, stores in enumerate(on_yield):
            index, mask = (
                ("n_id", "pad_node_mask") if type_index < types else ("e_id", "pad_edge_mask")
            )
            for key, store in stores.items():
                attribute = config.attributes[type_index][key]
                if is_deferred(config, type_index, key, store):
                    self._deferred.append((type_index, key, store, attribute))
                    table = _table(store)
                    if table is not None:
                        # Or the CUDA graphs of torch.compile would copy all of it at each replay.
                        torch._dynamo.mark_static_address(table, guard=False)
                elif attribute.role is Role.ENTRIES:
                    self._ragged.append((type_index, key, store))
                elif attribute.role is Role.WHOLE:
                    assert isinstance(store, DenseStore)
                    self._whole.append((type_index, key, store.tensor))
                else:
                    zeroed_by = mask if attribute.role is Role.ROWS else ""
                    self._reads.append((type_index, key, store, index, zeroed_by))
        self._axes = [
            (type_index, key, attribute.axis)
            for type_index, attributes in enumerate(config.kept_attributes())
            for key, attribute in attributes.items()
            if attribute.axis
        ]
        self._unshown = () if config.edge_ids else range(types, len(on_yield))
        self._stores = [read[2] for read in self._reads] + [read[2] for read in self._ragged]
        self._device = config.device
        moves = config.host_ids and self._device.type == "cuda"
        self._to_host = _HostIds(config) if moves else None

    def __call__(
        self,
        batch: Batch,
        rewrite: Rewrite | None,
        batch_list: BatchList,
        epoch: int,
        number: int,
        coming: Batch | None = None,
    ) -> Batch:
        """Return `batch` with its remaining attributes.

        `epoch` and `number` name the batch. Both are -1 outside an epoch, where the batch is all of
        `batch_list`. `coming` is the next batch, which is given futures for the rows that are
        fetched ahead.
        """
        if rewrite:
            batch = rewrite(batch)
        if self._reads or self._ragged or self._whole:
            ranged(GATHER, self._read)(batch, (epoch, number), coming)
        for type_index, key, store, attribute in self._deferred:
            batch.attributes[type_index][key] = _defer(store, attribute, batch.sampled[type_index])
        for type_index, key, axis in self._axes:
            if isinstance(rows := batch.attributes[type_index].get(key), Tensor):
                batch.attributes[type_index][key] = rows.movedim(0, axis).contiguous()
        for type_index in self._unshown:
            batch.sampled[type_index].pop("e_id", None)
        if self._to_host:
            self._to_host(batch, batch_list, max(number - batch_list.first, 0), rewrite is not None)
        return batch

    def _read(self, batch: Batch, place: Place, coming: Batch | None) -> None:
        attributes, futures = batch.attributes, []
        for type_index, key, store, index_key, mask_key in self._reads:
            if (index := batch.sampled[type_index].get(index_key)) is None:
                continue
            if isinstance(store, FetchedStore):
                later = coming.sampled[type_index][index_key] if coming else None
                rows, future = store.take(
                    index, place, attributes[type_index].pop(key, None), later
                )
                if future:
                    futures.append(future)
                if coming:
                    coming.attributes[type_index][key] = future
            else:
                rows = store.read(index)
            attributes[type_index][key] = _cleared(rows, batch.sampled[type_index].get(mask_key))
        start(futures)
        for type_index, key, tensor in self._whole:
            if attributes[type_index]:  # else a rewrite has dropped the ids
                lend(tensor)
                attributes[type_index][key] = tensor.clone()
        columns = [
            (attributes[type_index], key, store)
            for type_index, key, store in self._ragged
            if attributes[type_index]
        ]
        if columns:
            bounds = [(store, fields[key + BOUNDS]) for fields, key, store in columns]
            for (fields, key, _), cells in zip(columns, read_cells(bounds), strict=True):
                fields[key], fields[key + BOUNDS] = cells
        await_host_reads(self._stores, self._device)


def is_deferred(config: SamplerConfig, type_index: int, key: str, store: Store) -> bool:
    """Return whether a batch holds a `Deferred` for an attribute, in place of its rows."""
    if key not in config.deferred or type_index >= len(config.shape.num_nodes):
        return False
    traceable = config.pad is False or _table(store) is not None  # by torch.compile
    return store.deferrable and traceable and not config.attributes[type_index][key].axis


def fetched_ahead(config: SamplerConfig, prefetch: int | None) -> list[Attribute]:
    """Return the attributes whose rows are fetched a batch ahead.

    A rewrite decides which rows those are, and is the user's code, so it cannot be run early.
    On a GPU, rows that come ahead change streams, which the allocator has to take note of.
    """
    device = config.device
    if prefetch == 0 or config.rewritten or (device.type == "cuda" and not gpus.records_streams()):
        return []
    return [
        attribute
        for of_type in config.kept_attributes()
        for attribute in of_type.values()
        if isinstance(attribute.value, StoreMaker) and attribute.value.can_fetch_ahead(device)
    ]


class _HostIds:
    """The step that replaces the ids which a config names by host tensors.

    The host knows a batch's inputs already. All other ids come back together, with one wait.
    """

    def __init__(self, config: SamplerConfig) -> None:
        names, own = config.host_ids, config.seeds.input_ids
        types, relations = len(config.shape.num_nodes), len(config.shape.ends)
        self._device = config.device
        self._inputs = "input_id" in names
        self._own = config.seeds, own.cpu() if self._inputs and own is not None else None
        keys = ["n_id"] * types + ["e_id"] * relations
        self._keys = [(type_index, key) for type_index, key in enumerate(keys) if key in names]

    def __call__(self, batch: Batch, batch_list: BatchList, number: int, rewritten: bool) -> None:
        """Move the ids of `batch`, which is batch `number` of `batch_list`, to the host.

        If the batch is `rewritten`, its inputs may no longer be those in `batch_list`.
        """
        wanted: list[tuple[Fields, str]] = [
            (
                batch.attributes[type_index]
                if key in batch.attributes[type_index]
                else batch.sampled[type_index],
                key,
            )
            for type_index, key in self._keys  # the user's own `n_id` or `e_id` is shown
        ]
        if self._inputs and rewritten:
            wanted += ((fields, "input_id") for fields in batch.seed_lists or [batch.inputs])
        elif self._inputs:
            self._list_inputs(batch, batch_list, number)

        copying = False
        for fields, key in wanted:
            ids = fields.get(key)
            if isinstance(ids, Tensor) and ids.is_cuda:
                fields[key], copying = ids.to("cpu", non_blocking=True), True
        if copying:
            ranged(WAIT, torch.cuda.current_stream(self._device).synchronize)()

    def _list_inputs(self, batch: Batch, batch_list: BatchList, number: int) -> None:
        """Set a batch's `input_id` from the positions that the host has, with no wait."""
        seeds, known = (
            (batch_list.seeds, batch_list.seeds.input_ids) if batch_list.seeds else self._own
        )
        positions = batch_list.positions[batch_list.bounds[number] : batch_list.bounds[number + 1]]
        lists = [positions if known is None else known[positions]]
        if seeds.are_mixed:
            seed_lists = torch.from_numpy(seeds.list_of(positions.numpy()))
            lists = [
                lists[0][seed_lists == list_index] for list_index in range(len(seeds.seed_lists))
            ]
        for fields, ids in zip(batch.seed_lists or [batch.inputs], lists, strict=True):
            fields["input_id"] = padded = ids.new_zeros(fields["input_id"].shape)
            padded[: len(ids)] = ids


def _table(store: Store) -> Tensor | None:
    """Return a store's tensor if it is dense and lies on the loader's device, else None."""
    return store.tensor if isinstance(store, DenseStore) and not store.job.uva else None


def _defer(store: Store, attribute: Attribute, fields: Fields) -> Deferred:
    index, real, table = fields["n_id"], fields.get("pad_node_mask"), _table(store)
    if table is not None:
        lend(table)
    source = store.tensor if isinstance(store, DenseStore) else attribute.value
    gather = functools.partial(_gather, store, index, real)
    return Deferred(table, index, real, gather, attribute.name, (source, index))


def _gather(store: Store, index: Tensor, real: Tensor | None) -> Any:
    lend(index)  # the read may be on any stream
    if real is not None:
        lend(real)
    rows = _cleared(ranged(GATHER, store.read)(index), real)
    await_host_reads([store], index.device)
    return rows


def _cleared(rows: Any, real: Tensor | None) -> Any:
    """Zero the padding of dense rows, as the gather does."""
    if real is None or type(rows) is not Tensor or rows.layout != torch.strided or not rows.numel():
        return rows
    if rows.requires_grad or not rows.is_contiguous():
        return rows.masked_fill(~real.view(-1, *[1] * (rows.dim() - 1)), 0)
    as_bytes(rows).masked_fill_(~real[:, None], 0)
    return rows
