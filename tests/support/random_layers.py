"""Random models, as Python source from a grammar, so that a failing example can be read."""

import functools
import re

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as gnn
from torch_geometric import utils

from support.trimming import WIDTH

# N has a row for each node, E for each edge, S two numbers for each edge, and W a single one. Once
# an expression is deep enough, a symbol becomes one of its first `_LEAVES` forms.
_LEAVES = {"N": 3, "E": 3, "S": 1, "W": 2}
_GRAMMAR = {
    "N": """a | b | x
        <L>(<N>) | <L>(<N>) + <L>(<N>) | <N> + <L>(<SUM>) | <L>(<SUM>) + <L>(<V>) | <N> + bias
        (<V> + <NARROWED>) * <V>
        <SUM> | <SUM> | <SUM> + <N> | <N>.relu() | drop(<N>.relu()) | drop(<N>).relu() | <N>.tanh()
        <N> * <N>.sigmoid() | F.layer_norm(<N> + x, (4,)) | torch.stack([<N>, <L>(<N>)]).sum(0)
        torch.cat([<N>, <N>], 1)[:, 2:6] | <N>.t().sin().t() | <N>.reshape(-1, 2).cos().view(n, 4)
        scatter(<E>, <END>, 0, n, <HOW>) | <N>.index_add(0, <END>, <E>)
        <N>.scatter_reduce(0, dst[:, None].expand(-1, 4), <E>.tanh(), <REDUCE>, include_self=<BOOL>)
        torch.zeros_like(x).index_put_((dst,), <E>, accumulate=True)
        scatter(<E>.t(), dst, 1, n, <HOW>).t() | segments(<E>, dst, n, <HOW>)
        scatter(<E>.reshape(-1, 2, 2) * <S>[..., None], dst, 0, n, <MEAN>).flatten(1)
        scatter(<L>(<N>).view(n, 2, 2)[src] * <S>.unsqueeze(2), dst, 0, n).view(n, 4)
        matrix(src, dst, <W>.detach(), n, <LAYOUT>) @ <N>
        <N> / (utils.degree(<END>, n)[:, None] + 1)
        sage(<N>, torch.stack([src, dst])) | gcn(<N>, torch.stack([src, dst]))
        gcn(<N>, torch.stack([src, dst]), <W>.sigmoid()) | gat(<N>, torch.stack([src, dst]))
        <N> - <N>.mean(0) | <N> + <N>[:3].sum(0) | <N> + <N>[-2:].cumsum(0)[1] | <N>.flip(0)
        torch.where(x[:, :1] > 0, <N>, <N>) | torch.cat([<N>[:5], <N>[5:]]) | <N>.detach()
        torch.no_grad()(lambda: <N> + 0)()
        checkpoint(lambda a, b, m, w, src, dst: <N>, a + 0, b + 0, m + 0, w + 0, src, dst)""",
    "SUM": """scatter(<V>[src], dst, 0, n, <MEAN>) | scatter(<N>[src], dst, 0, n, <MEAN>)
        scatter(<N>[src] * <W>[:, None], dst, 0, n, <MEAN>) | scatter(<E>, dst, 0, n, <MEAN>)
        <NARROWED>""",
    "NARROWED": "wide(scatter(torch.cat([<N>, <V>], 1)[src], dst, 0, n, <MEAN>))",
    "E": """m | <V>[src] | <V>[dst]
        <N>[src] | <N>.index_select(0, <END>) | <L>(<E>) | <E> * <W>.view(-1, 1) | <E> / 2
        <E> / (<W>.abs() + 1)[:, None] | <E> - <E> / 3 | <E>.relu() | <E> * (src != dst)[:, None]
        <N>.gather(0, src[:, None].expand(-1, 4)) | utils.softmax(<E>, <END>, num_nodes=n)""",
    "S": """m[:, :2] | utils.softmax(<S>, dst, num_nodes=n) | F.leaky_relu(<S> + <S>)
        (<N>.reshape(n, 2, 2)[src] * <N>.reshape(n, 2, 2)[dst]).sum(-1).tanh()
        (<L>(<N>).view(n, 2, 2)[src] * <N>.reshape(n, 2, 2)[dst]).sum(-1).tanh()
        (<L>(<N>).view(n, 2, 2) * bias.view(1, 2, 2)).sum(-1)[<END>]""",
    "W": """w | m[:, 0] | <S>[:, 1] | (<E> * <E>).sum(1).tanh() | <N>[:, 0][<END>]
        (utils.degree(src, n) + 1).pow(-0.5)[dst].to(w.dtype)""",
    "LINE": """<V> = <N> | <V> = <N> | a = <L>(<SUM>) + <L>(a) | a = drop(a.relu())
        m = <E> | w = <W>
        <V> = <N> + 0; <V> += <N> + 0 | a = a + 0; <V> = a.view(n, 4); a.mul_(2) | <V>.relu_()
        <V>[:, 1] = <N>[:, 0] + 0 | <V>[:4] = <N>[:4] + 0 | <V>[:, :2] *= 2 | <V>[x[:, 0] > 0] = 1
        <V>.index_add_(0, dst, <E> + 0) | m.mul_(2) | b = a.t().t() | <V>[2:7] += 1
        keep = <MASK>; src, dst, m, w = src[keep], dst[keep], m[keep], w[keep]
        (src, dst), m = utils.add_self_loops(torch.stack([src, dst]), m, <FILL>, n); w = m[:, 0]
        src, dst = dst, src
        order = src.argsort(stable=True); src, dst = src[order], dst[order]""",
    "MASK": "src != dst | src % 3 > 0 | src < 0 | dst < 9",
    "FILL": "1.0 | 'mean'",
    "V": "a | b",
    "L": "lins[0] | lins[1] | lins[2]",
    "END": "dst | src",
    "MEAN": "'sum' | 'mean'",
    "HOW": "'sum' | 'mean' | 'max' | 'min'",
    "REDUCE": "'sum' | 'mean' | 'amax' | 'amin' | 'prod'",
    "BOOL": "True | False",
    "LAYOUT": "torch.sparse_coo | torch.sparse_csr | torch.sparse_csc",
}
_FORMS = {symbol: re.split(r" \| |\n +", text) for symbol, text in _GRAMMAR.items()}


def _expanded(text, depth, choose):
    def expand(match):
        forms = _FORMS[match[1]]
        form = choose(forms if depth > 0 else forms[: _LEAVES.get(match[1])])
        text = _expanded(form, depth - 1, choose)
        return f"({text})" if match[1] in _LEAVES and re.search(" [-+*/@] ", form) else text

    return re.sub(r"<([A-Z]+)>", expand, text)


@st.composite
def programs(draw):
    """Return the lines of a forward pass, which leaves its result in `out`."""
    random = draw(st.randoms(use_true_random=True))
    lines = ["<LINE>"] * random.randint(1, 5) + ["out = <N> + <V>"]
    return "\n".join(_expanded(line, random.randint(2, 3), random.choice) for line in lines)


def _segments(messages, targets, count, how):
    targets, order = targets.sort(stable=True)
    pointers = torch.searchsorted(targets, torch.arange(count + 1, device=targets.device))
    return utils.segment(messages[order], pointers, how)


def _matrix(sources, targets, weights, count, layout):
    matrix = torch.sparse_coo_tensor(torch.stack([targets, sources]), weights, (count, count))
    return matrix.to_sparse(layout=layout)


class RandomModel(nn.Module):
    """Runs a program. Its dropout is too rare to drop anything."""

    def __init__(self, program):
        super().__init__()
        self.program, self.bias = program, nn.Parameter(torch.randn(WIDTH))
        self.lins = nn.ModuleList(
            nn.Linear(WIDTH, WIDTH, bias=bias) for bias in (True, True, False)
        )
        self.wide, self.drop = nn.Linear(2 * WIDTH, WIDTH), nn.Dropout(1e-12)
        self.sage, self.gcn = gnn.SAGEConv(WIDTH, WIDTH), gnn.GCNConv(WIDTH, WIDTH)
        self.gat = gnn.GATConv(WIDTH, WIDTH // 2, heads=2)

    def forward(self, x, edge_index, edge_attr, edge_weight):
        names = {"torch": torch, "F": F, "utils": utils}
        names["checkpoint"] = functools.partial(checkpoint, use_reentrant=False)
        names |= {"scatter": utils.scatter, "segments": _segments, "matrix": _matrix}
        names |= dict(self.named_children()) | {"bias": self.bias, "x": x, "n": len(x)}
        names |= {"a": self.lins[0](x), "b": x.cos(), "m": edge_attr.repeat(1, 2), "w": edge_weight}
        names |= {"src": edge_index[0], "dst": edge_index[1]}
        try:
            exec(self.program, names)
            return names["out"]
        finally:
            for name in "abmw":  # a cycle would keep them
                del names[name]
            names.pop("out", None)
