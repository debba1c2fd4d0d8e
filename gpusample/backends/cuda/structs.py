"""The kernels' structs as named tuples. kernels/ explains them, and the launcher compares both."""

from typing import NamedTuple

from torch import Tensor

from gpusample.core.graph import Relation

Array = Tensor | None


class Group(NamedTuple):
    key: int
    first: int
    counts: Tensor
    columns: int


class Nodes(NamedTuple):
    ids: Tensor
    seed_indices: Array
    width: int


class Edges(NamedTuple):
    sources: Tensor
    targets: Tensor
    ids: Array
    width: int


class Slots(NamedTuple):
    begin: int
    end: int
    stride: int
    row_ends: Array = None
    rows: int = 0
    sources: Array = None
    edge_ids: Array = None
    width: int = 0
    marks: Array = None
    mark_width: int = 0
    first_claim: int = 0


class Table(NamedTuple):
    words: Array = None
    width: int = 0
    key_range: int = 0
    mask: int = 0
    base: int = 0
    front: Array = None
    front_mask: int = 0


class Csr(NamedTuple):
    offsets: Tensor
    sources: Tensor
    edge_ids: Array
    times: Array
    weights: Array
    by_source: Array
    stride: int

    @classmethod
    def of(cls, relation: Relation) -> "Csr":
        return cls(*[getattr(relation, name) for name in cls._fields])


class Rule(NamedTuple):
    rng_stream: int
    fanout: int
    replace: int
    ranges: Array


class Members(NamedTuple):
    keys: Tensor
    locals: Tensor
    width: int
    key_range: int
    spans: Array = None


class Finds(NamedTuple):
    ends: Tensor
    firsts: Tensor
    sources: Tensor


class Shortlists(NamedTuple):
    repeats: Array
    cells: Tensor
    width: int
    spare: int


class Inputs(NamedTuple):
    batches: Tensor
    positions: Tensor
    times: Array = None
    earliest: Array = None
    latest: Array = None
    newest_negative: Array = None


class Positives(NamedTuple):
    keys: Array
    size: int
    range: int


class Pool(NamedTuple):
    size: int = 0
    nodes: Array = None
    times: Array = None
    weights: Array = None


class Listing(NamedTuple):
    offset: int
    total: int
    keys: Array
    places: Array
    width: int
    seed_times: Array
    seed_inputs: Array
    records: Array
    num_seeds: int


class Sums(NamedTuple):
    x: Tensor
    ids: Array
    sources: Tensor
    order: Array
    weights: Array
    counts: Array
    offsets: Tensor
    gate: Array
    block_sums: Tensor
    out: Tensor
    num_sources: int
    rows: int
    blocks: int
    block_bits: int
    pieces: int
    x_pieces: int
    heads: int
    columns: int
    type: int
    mean: bool
    own: int
    gate_scale: int


class Dots(NamedTuple):
    x: Tensor
    ids: Array
    sources: Tensor
    y: Tensor
    targets: Tensor
    out: Tensor
    num_sources: int
    num_targets: int
    edges: int
    heads: int
    head_pieces: int
    x_pieces: int
    columns: int
    type: int


class Activation(NamedTuple):
    x: Tensor
    gate: Array
    device_key: Array
    out: Tensor
    key: int
    pieces: int
    threshold: int
    scale: int
    relu: bool
    columns: int
    type: int


class Packed(NamedTuple):
    """A struct that is already laid out. Its addresses came from `Launcher.address`."""

    struct: str
    content: bytes | bytearray
