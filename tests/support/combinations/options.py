"""Draws one case from its seed: a graph, and a choice for every option of a loader.

Each `@option` has its own random numbers, so a new one leaves the draws of the others alone.
"""

import random as random_module

import torch
from torch.utils.data import BatchSampler
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NegativeSampling, NumNeighbors

from support.combinations.case import Case
from support.combinations.graphs import FORMS, NODE_KEYS, ends, numbers, odd_graph, storages

_OPTIONS = []
MANY = 1000  # a fanout above every degree

# The values that force each path of large graphs on small ones.
TUNINGS = {
    "GROUP_SIZE": [1, 2, 3],
    "GROUP_BYTES": [1],
    "WARM_LOADERS": [0],
    "BLOCK_SIZE": [32, 64],
    "PCIE_BLOCKS": [1],
    "WIDE_IDS_FROM": [0],
    "WIDE_OFFSETS_FROM": [0],
    "DENSE_TABLE_NODES": [0],
    "DENSE_TABLE_RATIO": [0],
    "FRONT_RATIO": [0],
    "SHORT_ROW": [0, 2],
    "SHORT_ROW_SLOTS": [0, 8],
    "LONG_ROW_SLOTS": [0, 8],
    "BUFFER_MARGIN": [0, 0.5, 1],
    "BUFFER_SPARE": [0, 1],
    "SCANNED_ROW": [0, 4],
    "LABOR_PIECE": [1, 3],
    "LABOR_SPARE": [0],
    "CHUNK_EDGES": [32],
    "CHUNK_BYTES": [128],
    "CPU_THREADS": [1],
    "THREADED_BATCH_BYTES": [0],
}
_TOGETHER = [
    ("DENSE_TABLE_NODES", "DENSE_TABLE_RATIO"),
    ("SHORT_ROW_SLOTS", "LONG_ROW_SLOTS", "BUFFER_MARGIN", "BUFFER_SPARE"),
    ("SCANNED_ROW",),
]


def option(choose):
    """Adds a function that fills in a case, after those above it."""
    _OPTIONS.append(choose)
    return choose


def draw(seed):
    case = Case(seed)
    for choose in _OPTIONS:
        choose(case, random_module.Random(f"{seed} {choose.__name__}"))
    return case


def _sometimes(random, arguments, chance, **choices):
    for name, values in choices.items():
        if random.random() < chance:
            arguments[name] = random.choice(values)


def _container(random, tensor):
    return random.choice([tensor, tensor, tensor.numpy(), tensor.tolist() or tensor])


@option
def graph(case, random):
    case.links, case.certain = random.random() < 0.5, random.random() < 0.3
    case.form = random.choice([*FORMS, "plain", "plain", "stores", "prepared"])
    case.data, case.start = odd_graph(random, random.random() < 0.6, case.form == "adj_t")
    nodes, edges = storages(case.data)
    if case.form == "stores" and not (edges and all("x" in own for own in nodes.values())):
        case.form = "plain"  # stores could not tell all its sizes


@option
def inputs(case, random):
    nodes, edges = storages(case.data)
    filled = [name for name in nodes if case.size(name)]
    count = random.choice([0, 1, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7, 9])
    if case.links:
        kinds = [kind for kind in edges if all(map(case.size, ends(kind)))]
        absent = random.choice(filled), "new", random.choice(filled)
        case.kind = random.choice(kinds * 8 + [absent] * case.hetero)
        case.inputs = torch.stack([numbers(random, count, case.size(e)) for e in ends(case.kind)])
        real = edges[case.kind].edge_index if case.kind in edges else torch.empty(2, 0)
        if real.numel():
            case.inputs[:, count // 3 :] = real[:, numbers(random, count - count // 3, len(real.T))]
        name, everything = "edge_label_index", real if 0 < len(real.T) < 16 else None
    else:
        case.kind = random.choice(filled)
        size = case.size(case.kind)
        case.inputs = numbers(random, count, size)
        if case.certain or random.random() < 0.5:  # PyG goes wrong on a repeated seed
            case.inputs = torch.tensor(random.sample(range(size), min(count, size))).long()
        name, everything = "input_nodes", torch.arange(size) if size < 10 else None

    given = _container(random, case.inputs) if count else case.inputs
    if everything is not None and random.random() < 0.2:
        case.inputs, given = everything, None
    ids = torch.arange(case.count)
    if not case.links and given is not None and random.random() < 0.2:
        case.inputs = ids = case.inputs.unique()
        given = torch.zeros(size, dtype=torch.bool).index_fill_(0, ids, True)
    if random.random() < 0.2:
        case.full["input_id"] = ids = numbers(random, case.count, 1000)
    case.plain[name], case.full[name] = case.typed(case.inputs), case.typed(given)
    key = case.kind, "input_id"
    case.effects.append(lambda batch: batch.update({key: ids[batch[key]]}))


@option
def time(case, random):
    nodes, edges = storages(case.data)
    if random.random() < 0.55:
        return _sometimes(random, case.plain, 0.4, disjoint=[True])
    case.plain["time_attr"] = key = random.choice(["node_time", *["edge_time"] * bool(edges)])
    case.times = numbers(random, case.count, 10) + case.start - 1
    timed = case.links and key == "edge_time" and key in edges.get(case.kind, ())
    if timed and random.random() < 0.7:
        listed = edges[case.kind].edge_index.T.tolist()  # links get their edges' times
        for number, link in enumerate(case.inputs.T.tolist()):
            if link in listed:
                case.times[number] = edges[case.kind][key][listed.index(link)]
    for kind, storage in edges.items() if case.hetero and key == "edge_time" else ():
        paired = any(kind[1] == f"rev_{k[1]}" or k[1] == f"rev_{kind[1]}" for k in edges)
        if paired and key not in storage:  # a type needs times if its reverse has them
            storage[key] = numbers(random, storage.num_edges, 8) + case.start
    name = "edge_label_time" if case.links else "input_time"
    if not case.links and key == "node_time" and key in nodes[case.kind] and random.random() < 0.4:
        case.times = nodes[case.kind][key][case.inputs]
    else:
        case.plain[name], case.full[name] = case.times, _container(random, case.times)
    _sometimes(random, case.plain, 0.4, temporal_strategy=["last"], disjoint=[True, False])
    _sometimes(random, case.plain, 0.4 * (not case.certain), time_window=[0, 1, 3, 2**63 - 1])


@option
def several_types(case, random):
    """Replaces the inputs, and their times, by lists for two or more node types."""
    nodes, key = storages(case.data)[0], case.plain.get("time_attr")
    if case.links or case.certain or len(nodes) < 2 or random.random() < 0.3:
        return
    names = random.sample(list(nodes), random.randint(2, len(nodes)))
    lists, given, ids, own_ids, times, given_times = {}, {}, {}, {}, [], {}
    for name in names:
        size = case.size(name)
        lists[name] = numbers(random, random.choice([0, 2, 3, 4, 6]) * (size > 0), size or 1)
        given[name], ids[name] = _container(random, lists[name]), torch.arange(len(lists[name]))
        if (chance := random.random()) < 0.2 and size:
            lists[name] = ids[name] = lists[name].unique()
            given[name] = torch.zeros(size, dtype=torch.bool).index_fill_(0, ids[name], True)
        elif chance < 0.4:
            ids[name] = own_ids[name] = numbers(random, len(lists[name]), 1000)
        if key == "node_time" and key in nodes[name] and random.random() < 0.4:
            times.append(nodes[name][key][lists[name]])
        else:
            times.append(numbers(random, len(lists[name]), 10) + case.start - 1)
            given_times[name] = times[-1]
    case.counts = {name: len(own) for name, own in lists.items()}
    case.inputs, case.times = torch.cat([*lists.values()]), torch.cat(times) if key else None
    case.plain.pop("input_time", None)
    case.plain["input_nodes"], case.full = lists, {"input_nodes": given, "input_id": own_ids}
    if key and given_times:
        case.plain["input_time"] = given_times
    case.effects = [
        lambda batch: batch.update({(n, "input_id"): ids[n][batch[n, "input_id"]] for n in names})
    ]


@option
def strict_time(case, random):
    """PyG includes a seed's own time."""
    if case.times is not None and case.certain:
        case.plain["strict_time"] = False
    elif case.times is not None:
        _sometimes(random, case.plain, 0.4, strict_time=[True, True, False])


@option
def floating_times(case, random):
    """Quarters of the integer times, which floats hold exactly."""
    if case.times is None or case.certain or abs(case.start) > 100 or random.random() < 0.5:
        return
    dtype, key = random.choice([torch.float32, torch.float64]), case.plain["time_attr"]

    def quarters(value):
        if isinstance(value, dict):
            return {name: quarters(own) for name, own in value.items()}
        return torch.as_tensor(value).to(dtype) / 4

    for storage in (storage for storage in case.data.stores if key in storage):
        storage[key] = quarters(storage[key])
    case.times = quarters(case.times)
    for arguments in case.plain, case.full:
        for name in arguments.keys() & {"input_time", "edge_label_time"}:
            arguments[name] = quarters(arguments[name])
    if case.plain.get("time_window", 0) in (1, 3):
        case.plain["time_window"] /= 4


@option
def weights(case, random):
    if storages(case.data)[1] and not (case.certain and "time_attr" in case.plain):
        _sometimes(random, case.plain, 0.35, weight_attr=["edge_weight"])


@option
def fanouts(case, random):
    nodes, edges = storages(case.data)
    _sometimes(random, case.plain, 0.3, replace=[True])

    def choices(kind):
        if not case.certain:
            return [-1, 0, 1, 1, 2, 2, 3, 5] + [70] * (
                case.hops < 3 and "replace" not in case.plain
            )
        key = case.plain.get("time_attr")
        timed = key in (nodes[ends(kind)[0]] if key == "node_time" else edges[kind])
        drawn = "replace" in case.plain or "weight_attr" in case.plain
        newest = timed and "temporal_strategy" in case.plain
        return [-1, -1, 0] + ([] if drawn else [MANY, *[1, 2, 3] * newest])

    case.hops = random.choice([0, 1, 1, 2, 2, 2, 2, 3])
    case.fanouts = {k: [random.choice(choices(k)) for _ in range(case.hops)] for k in edges}
    given = first = next(iter(case.fanouts.values()), [1] * case.hops)
    if case.hetero and edges and (case.certain or random.random() < 0.5):
        given = case.fanouts
        others = dict(list(given.items())[1:])
        _sometimes(random, case.full, 0.3, num_neighbors=[NumNeighbors(others, default=first)])
    else:
        case.fanouts = dict.fromkeys(edges, first)
    case.plain["num_neighbors"] = given


@option
def strategy(case, random):
    if not (case.certain or case.disjoint or {"replace", "weight_attr"} & case.plain.keys()):
        _sometimes(random, case.plain, 0.6, strategy=["labor"])


@option
def negatives(case, random):
    if not case.links:
        return
    mode = random.choice([None, "binary", "binary", "triplet"])
    if mode != "triplet" and random.random() < 0.5:
        labels = numbers(random, case.count, 3)
        case.plain["edge_label"] = random.choice([labels, labels + 0.5, labels.repeat(2, 1).T + 1])
    if mode is None:
        return
    amount = random.choice([1, 1, 2, *[0.5, 1.5] * (mode == "binary" and not case.certain)])
    both = []
    for end in ends(case.kind):
        times = storages(case.data)[0][end].get("node_time", torch.zeros(case.size(end)))
        oldest = (torch.arange(len(times)) == times.argmin()).float()
        some = oldest + numbers(random, len(times), 3)
        both.append(oldest if case.certain else random.choice([None, None, some]))
    case.plain["neg_sampling"] = NegativeSampling(mode, amount, *both)
    if both[0] is both[1] is None:
        spellings = [{"neg_sampling": (mode, amount)}]
        spellings += [{"neg_sampling": None, "neg_sampling_ratio": amount}] * (mode == "binary")
        case.full |= random.choice(spellings)


@option
def true_negatives(case, random):
    """Only where every link can have some, whatever its time."""
    negatives, edges = case.plain.get("neg_sampling"), storages(case.data)[1]
    if negatives is None or case.certain or case.plain.get("time_attr") == "node_time":
        return
    free = torch.ones([case.size(end) for end in ends(case.kind)], dtype=torch.bool)
    free[tuple(case.inputs)] = False
    if case.kind in edges:
        free[tuple(edges[case.kind].edge_index)] = False
    if negatives.dst_weight is not None:
        free &= negatives.dst_weight > 0
    rows = free.any(1)
    if negatives.is_binary() and negatives.src_weight is not None:
        rows &= negatives.src_weight > 0
    if rows.any() if negatives.is_binary() else rows[case.inputs[0]].all():
        _sometimes(random, case.plain, 0.6, true_negatives=[True])


@option
def subgraph_type(case, random):
    kinds = ["directional", "directional", "bidirectional", "induced"]
    pyg_lacks = case.disjoint or "weight_attr" in case.plain
    case.subgraph_type = random.choice(kinds[: 4 - bool(case.certain and pyg_lacks)])
    old = case.subgraph_type == "induced" and random.random() < 0.2
    case.full |= {"directed": False} if old else {"subgraph_type": case.subgraph_type}


@option
def exclusion(case, random):
    if not case.links or case.certain or random.random() < 0.35:
        return
    kind, reverses = case.kind, [None]
    if case.hetero:
        back = [other for other in case.data.edge_types if other[::2] == kind[::-2]]
        named_reverses = [k for k in back if k[1] == f"rev_{kind[1]}" or kind[1] == f"rev_{k[1]}"]
        reverses = named_reverses + [kind] * (kind[0] == kind[2]) or (
            back if len(back) < 2 else None
        )
    case.plain["exclude_edges"], case.banned = "target", [(kind, False)]
    if reverses is not None and random.random() < 0.5:
        case.plain["exclude_edges"] = "target_and_reverse"
        case.banned += [(other, True) for other in reverses]


@option
def order(case, random):
    size, count = random.choice([2, 3, 4, 8, *[1] * (case.count < 6)]), case.count
    case.order = {"batch_size": size}
    way = random.choice(["in order", "shuffle", "shuffle", "sampler", "batch_sampler"])
    listed = random.sample(range(count), random.randint(count // 2, count))
    if way == "batch_sampler":
        case.order = {way: BatchSampler(listed, size, drop_last=False)}
    else:
        case.order |= {"sampler": listed} if way == "sampler" else {}
        case.order |= {"shuffle": True} if way == "shuffle" and count else {}
        _sometimes(random, case.order, 0.2, drop_last=[True])
    if "sampler" not in way:
        _sometimes(random, case.order, 0.25, shard=[(0, 1), (0, 2), (1, 2), (2, 3)])
    _sometimes(random, case.order, 0.7, seed=[0, 1, random.getrandbits(63)])
    _sometimes(random, case.order, 0.2, generator=[torch.Generator()])


class OwnData(Data):
    pass


class OwnHeteroData(HeteroData):
    pass


def _mark(batch):
    batch.marks = getattr(batch, "marks", 0) + 1
    return batch


def _unchanged(out):
    return out


@option
def outputs(case, random):
    def drop_edge_ids(batch):
        for kind in case.fanouts:
            batch.pop((kind, "e_id"), None)

    if random.random() < 0.2:
        case.full["edge_ids"] = False
        case.effects.append(drop_edge_ids)
    if random.random() < 0.15:
        case.full["transform"] = _mark
        case.effects.append(lambda batch: batch.update({(None, "marks"): 1}))
    if case.form == "stores":
        _sometimes(random, case.full, 0.3, custom_cls=[OwnHeteroData if case.hetero else OwnData])
    if random.random() < 0.15 and not case.counts:
        case.full["transform_sampler_output"] = _unchanged


@option
def padding(case, random):
    if case.form == "adj_t" or "transform_sampler_output" in case.full or random.random() < 0.8:
        return
    case.full["pad"] = True
    if random.random() < 0.5:  # often too small, so that batches come in a larger shape
        nodes, edges = storages(case.data)
        counts = (case.hops + 1, case.hops) if case.subgraph_type == "directional" else (1, 1)
        totals = {n: case.size(n) for n in nodes}, {k: len(edges[k].edge_index.T) for k in edges}
        pad = [
            {owner: [random.randint(1, 30) * (n > 0) for _ in range(count)] for owner, n in own}
            for own, count in zip(map(dict.items, totals), counts, strict=True)
        ]
        values = pad if case.hetero else [sizes[None] for sizes in pad]
        case.full["pad"] = dict(
            zip(("num_sampled_nodes", "num_sampled_edges"), values, strict=True)
        )


@option
def what_changes_no_batch(case, random):
    _sometimes(random, case.full, 0.5, prefetch=[0, 1, 3])
    ignored = {"num_workers": [2], "pin_memory": [True], "filter_per_worker": [True, False]}
    _sometimes(random, case.full, 0.1, is_sorted=[True], progress=[False], **ignored)
    routes = ["two epochs", "two epochs", "resumed", "pickled", "borrowed sampler"]
    case.route = random.choice(["one epoch"] * 7 + routes)
    case.on_gpu = random.choice(["host data"] * 6 + ["device data", "least memory"])
    if case.on_gpu == "device data" and (
        case.form in ("stores", "prepared", "adj_t") or case.route == "pickled"
    ):
        case.on_gpu = "host data"


@option
def host_ids(case, random):
    choices = [True, "input_id", "n_id", ("n_id", "input_id")]
    _sometimes(random, case.full, 0.3, host_ids=choices + ["e_id"] * ("edge_ids" not in case.full))


@option
def tuning(case, random):
    names = [name for name in TUNINGS if random.random() < 0.1]
    names += [name for group in _TOGETHER if random.random() < 0.4 for name in group]
    case.tuning = {name: random.choice(TUNINGS[name]) for name in names}
    if "WIDE_IDS_FROM" in case.tuning:  # both at once would be one more build of every kernel
        case.tuning.pop("WIDE_OFFSETS_FROM", None)


@option
def deferred(case, random):
    present = {key for storage in storages(case.data)[0].values() for key in storage}
    if (names := sorted(present & {*NODE_KEYS})) and random.random() < 0.3:
        case.full["defer"] = random.choice([names[0], names])
