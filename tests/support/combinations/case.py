"""One case: a graph, its loaders' arguments, and what the rules need to judge their batches."""

from dataclasses import dataclass, field

from torch_geometric.data import HeteroData

from support.combinations.graphs import storages


@dataclass
class Case:
    """Two loaders: a plain one, which the reference can judge, and one with all the options."""

    seed: int
    links: bool = False
    certain: bool = False  # whether nothing is left to chance, and PyG has all the options
    data: object = None
    start: int = 0  # of the times
    form: str = "plain"  # in which the full loader gets the data
    kind: object = None  # the node or edge type of the inputs
    inputs: object = None  # nodes, or links of shape [2, count]
    counts: dict = field(default_factory=dict)  # of `inputs` by node type, if they have several
    times: object = None  # by input
    fanouts: dict = field(default_factory=dict)  # by edge type
    hops: int = 0
    subgraph_type: str = "directional"
    banned: list = field(default_factory=list)  # edge types, with whether links are reversed there
    plain: dict = field(default_factory=dict)  # the arguments of both loaders
    order: dict = field(default_factory=dict)  # more of them, which cut the inputs into batches
    full: dict = field(default_factory=dict)  # those that the full loader adds or replaces
    effects: list = field(default_factory=list)  # edit a plain batch's fields as `full` should
    route: str = "one epoch"
    tuning: dict = field(default_factory=dict)
    on_gpu: str = "host data"

    @property
    def hetero(self):
        return isinstance(self.data, HeteroData)

    @property
    def count(self):
        return self.inputs.size(-1)

    @property
    def disjoint(self):
        return self.plain.get("disjoint") or "time_attr" in self.plain

    def size(self, node_type):
        return storages(self.data)[0][node_type].num_nodes

    def typed(self, value):
        if self.hetero:
            return self.kind if value is None else (self.kind, value)
        return value

    def __str__(self):
        shown = {k: v for k, v in vars(self).items() if k not in ("effects", "inputs", "times")}
        return "\n".join(f"{key}: {value}" for key, value in shown.items())
