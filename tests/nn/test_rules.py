"""Sweeps torch's calls between a layer and the output, and compares with the plain model.

Each case is a line of Python on `h`, the layer's output, whose last expression is the result. It
may use `g`, a second value of the same shape, `t`, which is `h` with three dimensions, and the
other names in `Sandwich.forward`.
"""

import collections
import copy
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch_geometric import utils
from torch_geometric.nn import SAGEConv

from gpusample import inference
from gpusample.nn.tracing import calls
from support.requirements import pyg_extension
from support.trimming import WIDTH, check, one_batch, rows, shaken, sparse_graph

NAMES = {"torch": torch, "F": F, "nn": nn, "np": np, "utils": utils, "checkpoint": checkpoint}
NAMES["Pair"] = collections.namedtuple("Pair", "first second")


def cases(text):
    return [case.strip() for line in text.splitlines() for case in line.split(" | ") if line]


BY_ROW = cases("""
h + g | 1 - h | 2 / (g.abs() + 1) | h**2 | 2**h | h % 0.3 | h.detach() // 0.3 | -h | +h | abs(h)
h * v | h * col | h * col.expand_as(h) | h * v.expand_as(h) | h / v[0] | torch.add(h, g, alpha=2)
torch.div(h, 0.3, rounding_mode="floor") | torch.mul(h, other=g) | h.t() * col[:, 0] | h * (g > 0)
~(h > 0) & (g < 1) ^ (h == g) | h + v.float() | h + v.long() | h @ w + v.float() | h.float() + v
h.clamp(min=g) | h.clamp(max=col) | torch.where(h > 0, g, 0.5) | h.where(col > 0, v) | h.max(g)
h.lerp(g, col) | h.addcmul(g, v, value=2) | h.masked_fill(col > 0, 3) | h.fmax(v) | h.isclose(g)
h.frexp()[0] | torch.polygamma(1, h.abs()) | h.round(decimals=1) | h.nan_to_num() | h.clone()
F.relu(h) | F.relu6(h) | F.elu(h) | F.selu(h) | F.celu(h) | F.gelu(h) | F.silu(h) | F.mish(h)
F.leaky_relu(h, 0.3) | F.softplus(h) | F.softsign(h) | F.hardtanh(h) | F.hardswish(h) | F.tanh(h)
F.hardsigmoid(h) | F.hardshrink(h) | F.softshrink(h) | F.tanhshrink(h) | F.logsigmoid(h)
F.threshold(h, 0.1, 2) | F.rrelu(h) | F.prelu(h, v) | F.glu(h) | F.sigmoid(h)
F.dropout(h, 1.0) | F.dropout(h, 0.5, False) | F.alpha_dropout(h, 0.5) | F.dropout1d(t, 0.5, False)
F.dropout2d(t[..., None], 0.5, False) | F.feature_alpha_dropout(t) | F.dropout1d(t, 1.0)
h.sum(1) | h.sum(-1, keepdim=True) | t.sum((1, 2)) | h.sum(axis=1) | h.t().sum(0) | h.mean(1)
h.nansum(1) | h.nanmean(1) | h.prod(1) | h.amax(1) | h.amin(-1) | h.max(1) | h.min(dim=1).indices
h.argmax(1) | h.argmin(1) | h.logsumexp(1) | h.std(1) | h.var(1, False) | torch.std_mean(h, 1)
torch.var_mean(h, dim=1) | (h > 0).any(1) | (h > 0).all(1) | h.median(1) | h.nanmedian(1)
h.count_nonzero(1) | h.cumsum(1) | h.cumprod(1) | h.cummax(1) | h.cummin(1) | h.logcumsumexp(1)
h.flip(1) | t.flip(1, 2) | h.roll(1, 1) | h.sort() | h.argsort() | h.mode() | h.topk(2)
h.kthvalue(2) | h.diff() | h.repeat_interleave(2, 1) | F.normalize(h)
h.norm(dim=1) | h.norm(1, -1) | torch.linalg.norm(h, dim=1) | torch.linalg.vector_norm(h, 3, 1)
torch.stack(h.detach().aminmax(dim=1), 1) | torch.cat(Pair(h, g), 1)
h.softmax(1) | F.log_softmax(h, -1) | F.softmin(t, 1) | torch.special.softmax(h, 1)
F.cosine_similarity(h, g) | F.cosine_similarity(h, v[None]) | F.pairwise_distance(h, g)
torch.linalg.vecdot(h, v) | torch.cross(h[:, :3], g[:, :3], 1) | torch.cdist(h, w[:3]) | t.tril()
torch.linalg.cross(h[:, :3], g[:, :3]) | torch.outer(h[:, 0], v) | torch.inner(h, w) | t.triu(1)
F.layer_norm(h, (d,), v, v) | F.rms_norm(h, (d,)) | F.group_norm(t, 1) | F.instance_norm(t)
F.batch_norm(h, v.detach(), v.detach().abs(), v) | F.pad(h, (1, 2)) | F.pad(t, (1, 1), "reflect")
F.max_pool1d(t, 2) | F.avg_pool1d(h, 2) | F.adaptive_avg_pool1d(t, 2) | F.adaptive_max_pool1d(t, 1)
F.max_pool2d(t[:, None], 2) | F.adaptive_avg_pool2d(t, 1) | F.conv1d(t, w[:3, :2, None])
F.conv2d(t[:, None], w[None, None, :2, :2]) | F.conv_transpose1d(t, w[:2, :3, None])
F.one_hot(h.argmax(1), d) | F.embedding(h.argmax(1), w) | w[h.argmax(1)] | h + F.embedding(ids, w)
F.cross_entropy(h, ids, reduction="none") | F.nll_loss(h, ids, reduction="none")
F.mse_loss(h, g, reduction="none") | F.l1_loss(h, g, reduction="none") | torch.bucketize(h, steps)
F.binary_cross_entropy_with_logits(h, g.sigmoid(), reduction="none")
F.smooth_l1_loss(h, g, reduction="none") | F.mse_loss(h[:, 0], g[:, 0], reduction="none")
F.linear(h, w, v) | F.linear(h, v) | F.linear(t, w[:, : d // 2]) | h @ w | h @ v | h.mv(v) | w @ h.T
h.mm(w) | t @ t.mT | t.bmm(t.transpose(1, 2)) | w[:, :2] @ t | torch.addmm(g, h, w, beta=2, alpha=3)
torch.baddbmm(t, t @ t.mT, t) | torch.tensordot(h, w, 1)
torch.einsum("nd,de->ne", h, w) | torch.einsum("...d,...d", h, g) | torch.einsum("nd->n", h)
torch.einsum("nab,ncb->acn", [t, t]) | F.bilinear(h, g, w[None]) | (lin(h) * v.float()).sum(1)
(lin(h).float() * v).sum(1) | (F.linear(h.float(), w.float()) * v).sum(1).float().round(decimals=2)
F.scaled_dot_product_attention(t, t, t) | F.scaled_dot_product_attention(t, t, t, is_causal=True)
h.view(n, -1, 2) | h.reshape(-1, d) | h.flatten().view(n, d) | h.view(-1, 2).sin().view_as(h)
h.unflatten(1, (2, -1)) | h[None].squeeze(0) | h.unsqueeze(-1) | t.permute(2, 0, 1).contiguous()
t.movedim(0, -1) | t.swapaxes(0, 1).reshape(-1, d // 2).sin().view(2, n, -1) | h.detach() | h.data
h.chunk(2, 1) | h.split([1, d - 1], -1) | h.tensor_split(2, 1) | t.unbind(1) | h.select(1, -1)
h.narrow(1, 1, 2) | h.unfold(1, 2, 2) | h[:, None].expand(-1, 2, -1) | h.expand(2, n, d)
h.repeat(1, 2) | h.repeat(2, 1, 1) | h.tile((1, 2)) | h.tile(2)
torch.cat([h, col, g], -1) | torch.stack([h, g]) | torch.stack([h, lin(g)], 1).sum(1)
torch.hstack([h, g]) | torch.cat([h, g])[:n] | torch.vstack([h, w])[:n]
torch.cat(h.split(5)) | h.narrow(0, -n, n) | h.repeat_interleave(2, 0).view(n, -1)
h[:, 1] | h[..., ::2] | h[:, [2, 0]] | h[:, v > 0] | h[:, np.int64(1)] | t[:, [0, 1], [1, 0]] | h[:]
h[torch.arange(n)] | h[torch.arange(n) - n] | h[torch.arange(n), 1] | h[torch.arange(n), ids]
h.index_select(1, ids[:3]) | h.gather(1, ids[:, None]) | h.take_along_dim(g.argsort(), 1)
h.scatter(1, ids[:, None], 2.0) | h.scatter_add(1, g.argsort(), g) | h.index_add(1, ids[:d], g)
h.index_fill(1, ids[:2], 3) | h.float().double() | h.to(torch.int32) | h.type_as(ids) | h.cpu()
h + torch.zeros_like(h) | h + h.new_ones(n, 1) | h * torch.full((n, d), 2.0) | h + h.new_tensor(2)
h + torch.ones_like(h, dtype=torch.long) | h + 0 * torch.rand_like(h)
h / np.sqrt(d) | np.float32(2) * h | h.renorm(2, 0, 1) | h + h.data.new(h.size()).fill_(1)
F.gumbel_softmax(h.detach(), hard=True).sum(1) | h + 0 * torch.normal(h, g.abs()).detach()
h += g; h | h.mul_(col).relu_() | F.elu(h, inplace=True); h | h.clamp_(min=0); t | t.add_(1); h
h[:, 0] = 1; h | h[:, :2] = g[:, 2:4]; h | h[h > 0] = 0; h | h[col[:, 0] > 0] = 2; h | h.copy_(g)
h[:2] = v; h | h[1:4, 1] = g[1:4, 0]; h | h[torch.tensor([1, -1])] = w[:2]; h
y = torch.zeros_like(h); y[:4] = h[:4]; y[4:] = g[4:]; y | y = h.detach().clone(); y.fill_(2) + h
h.index_put((torch.tensor([1, 1]),), v, accumulate=True) | h.masked_fill_(g > 0, 1)
y = h.t(); h.add_(1); y | y = h * 2; h.add_(1); y + h | y = +h; y.add_(1); h
checkpoint(lin, h, use_reentrant=False) | checkpoint(F.linear, h, w, use_reentrant=False).relu()
""")

MIXING = cases("""
h.renorm(2, 1, 1) | F.gumbel_softmax(h.detach(), dim=0).sum(0) | h.detach() * np.arange(d)
h.sum() | h.sum(0) | h.sum(-2) | h.sum(()) | t.sum((0, 2)) | h.t().sum(1) | h - h.mean(0) | h.max()
h - h.max(0)[0] | h.std(True) | h.var(0) | h.norm() | h.norm(2, 0) | torch.linalg.norm(h, 2)
h.cumsum(0) | h.cummax(-2) | h.flip(0) | h.flip(1, 0) | h.flipud() | h.roll(1) | h.roll(1, 0)
h.roll((1, 1), (1, 0)) | h.sort(0) | h[:, 0].sort() | h.t().sort() | h.t().topk(2) | h.diff(dim=0)
h.diff(dim=1, prepend=g) | h.median()
h.softmax(0) | h.t().softmax(-1) | F.normalize(h, dim=0) | F.normalize(h.t()) | h.argmax()
F.glu(h, 0) | F.cosine_similarity(h, g, 0) | F.pairwise_distance(h.t(), g.t()) | h.tril()
h.triu(1)
F.cosine_similarity(h[:, None], g[None], -1) | torch.cdist(h, g) | torch.cdist(h.t(), g.t())
torch.outer(h[:, 0], g[:, 0]) | torch.inner(h, g) | torch.inner(h.t(), g.t()) | h.diagonal()
torch.tensordot(h, g, ([0], [0])) | torch.tensordot(h, g, ([1], [1])) | torch.tensordot(h, g)
F.layer_norm(h, (n, d)) | F.layer_norm(h.t(), (n,)) | F.group_norm(h.t(), 2)
F.instance_norm(h[None])
F.instance_norm(h.t()[None]) | F.batch_norm(h, None, None, training=True) | F.pad(h, (0, 0, 1, 0))
F.batch_norm(h.t(), None, None, training=True) | F.avg_pool1d(h.t(), 2) | F.max_pool2d(h[None], 2)
F.conv1d(h, g[:2, :, None].new_ones(2, n, 1)) | F.conv1d(h.t()[None], w[:, :, None].repeat(1, 1, 2))
torch.addmm(v / 0, h, w, beta=0) | h.gt_(0) + 1 | torch.bucketize(g, h[:, 0].sort()[0])
F.cross_entropy(h, ids) | F.cross_entropy(h[:, 0], g[:, 0].softmax(0), reduction="none")
F.cross_entropy(h.t(), g.t().softmax(1), reduction="none") | F.mse_loss(h, g)
F.one_hot(h.argmax(1))
h @ h.t() | h.t() @ h | col.t() @ h | h[:, 0] @ g | F.linear(h, g) | F.linear(h.t(), g.t())
torch.einsum("nd,md->nm", h, g) | torch.einsum("nd,ne", h, g) | torch.einsum("nn->n", h @ g.t())
torch.einsum("nd,md->n", h, g) | h[:, :1] * g[:, 0] | h[:, None] - g | h[:1] * g | h * g[-1]
F.scaled_dot_product_attention(h[None], g[None], h[None]) | F.scaled_dot_product_attention(w, h, g)
h.view(d, n) | h.t().reshape(n, d) | h.view(2, -1, d).sum(0) | h.view(-1, 2, d).sum(1)
h.view(-1)[5:]
h.repeat(2, 1)[n - 1 :] | h.tile(2, 1)[n - 1 :] | h.unfold(0, 2, 1) | h.unbind()[7] | h.chunk(3)[1]
h.tensor_split([5, 2])[2] | h.narrow(0, -3, 2) | h[:1].expand(n, d) | h.repeat_interleave(2)[9:]
h.repeat_interleave(ids, 0) | h[:, 0].repeat_interleave(3) | torch.cat([g[-2:], h]) | h[-1] | h[3:1]
h[-4:] | h[1::2] | h[[5, -1, 5]] | h[ids] | h[ids.view(2, -1)] | h[ids, ids] | h[ids, 1]
h[None, ids]
h[ids[:, None], ids[:2]] | t[ids, :, ids % 2] | t[ids, 1] | h[col[:, 0] > 0] | h[g > 0] | h[True]
h[np.array([4, 1])] | h[(torch.tensor([4]), torch.tensor([1]))] | h[[[4, 5], [1, 2]]]
h.t()[:, ids]
h[torch.arange(n).flip(0), ids] | h[torch.arange(n) - 1, ids] | h[torch.arange(n)[:, None], ids[:2]]
h.gather(0, g.argsort(0)) | h.gather(0, ids[:, None].expand(n, d)) | h.gather(1, ids[:4, None])
h.take_along_dim(ids[:, None], 0) | h.take_along_dim(ids) | h.index_select(0, ids)
F.embedding(ids, h)
F.embedding(ids, h, padding_idx=1) | h.index_fill(0, ids, 2) | h.index_add(0, ids, g, alpha=2)
h.index_put((g > 0,), v[0]) | h.index_put((ids, ids), v[0]) | h.index_copy(0, ids[:5], g[:5])
h.scatter_add(0, g.argsort(0), g) | h.scatter(0, ids[:, None], 2.0) | h.index_add(0, ids, g)
h.scatter_reduce(0, ids[:, None].expand(n, d), g, "mean") | h.index_reduce(0, ids, g, "amax")
h.index_reduce(0, ids, g, "prod", include_self=False) | h * torch.equal(h, g) | h * h.allclose(h)
h.t().index_add(1, ids, g.t()).t() | torch.segment_reduce(h, "sum", offsets=ptr)
torch.segment_reduce(h, "max", offsets=ptr, initial=0)
torch.segment_reduce(h, "sum", lengths=ptr.diff())
utils.segment(h, ptr, "mean") | utils.segment(h.detach(), ptr, "min")
utils.softmax(h.float(), ptr=ptr).round(decimals=2)
""")

# `edges` is a sparse matrix of the batch's edges, whose values have a gradient.
SPARSE = cases("""
edges @ h | torch.sparse.mm(edges, h) | torch.spmm(edges.t(), h) | edges.to_sparse_csr() @ h
edges.detach().to_sparse_csc() @ h | h.t() @ edges | edges @ h[:, 0]
torch.sparse.addmm(g, edges, h)
torch.sparse.mm(edges.to_sparse_csr(), h, "mean")
torch.sparse.mm(edges.to_sparse_csr(), h, "amax")
torch.sparse.mm(edges.to_sparse_csr(), h.relu(), "amin") | utils.spmm(edges.to_sparse_csr(), h)
""")

ODD_VALUES = cases("""
F.dropout((h / 0 * col.relu()).detach().relu(), 1e-12)
h.take_along_dim(ids[:, None].expand(n, d) - 2, 0)
utils.scatter(h.detach().log()[src], dst, 0, n, "max")
utils.scatter((h.detach() / 0)[src], dst, 0, n, "min")
utils.scatter((9 * h).long()[src], dst, 0, n, "mean") | utils.scatter((h > 0)[src], dst, 0, n)
h.index_add(0, dst.int(), g[src.int()]) | h[:, :0] + 1 | utils.scatter(h[src, :0], dst, 0, n)
utils.scatter(torch.complex(h, g)[src] * col[src], dst, 0, n).abs()
(9 * h).long().scatter_reduce(0, dst[:, None].expand(-1, d), (9 * g).long()[src], "mean")
""")

# Each writes into memory that another value shares or has read, or changes the modes in between.
WRITES = cases("""
h[:, 0] += 1; h | h[:2] *= 2; t | h.t().mul_(2); h | h.data.clamp_(max=0); h | h.detach().zero_(); t
y = h[:, :2] * 2; h[:, 0] += 1; y | y = h.t().t()[1:] + 1; h[:, 0] += 1; y | y = h[ids]; h[1] = 0; y
h = h.detach(); y = h[:, :2] * 2; h[:, 0] += 1; y | h + torch.ones_like(input=h)
h.requires_grad and h.retain_grad(); h += 1; h * h.retains_grad
h[:, 0] += 1; h[:4] = utils.scatter(h[src] * col[src], dst, dim_size=n)[:4]; h
h[2:7] += 1; y = utils.scatter(h[src] * g[src, :1], dst, dim_size=n).sum(0); h[:, 1] = 0; h + y
h[2:7] += 1; y = utils.scatter(h[src], dst, 0, n, "max").sum(0); h[:, 1] = 0; h + y
y = utils.scatter(h[src] * g[src, :1], dst, 0, n).sum(0); z = h.diagonal(); z += 1; h + y
h[2:7] += 1; y = (h[src] * g[dst]).sum(1).sum(); h[:, 1] = 0; h + y
h[2:7] += 1; y = lin(utils.scatter(h[src] * g[src, :1], dst, 0, n)).sum(0); h[:, 1] = 0; h + y
(g + F.linear(utils.scatter(h.repeat(1, 2)[src], dst, dim_size=n), w.repeat(1, 2))) * g
F.linear(utils.scatter(h.float()[src] * col[src], dst, dim_size=n), w[:2]).round(decimals=2)
y = h.t().contiguous(); z = y.t(); y.add_(1); z | y = h.t().reshape(-1); z = y[2:]; y[3] = 1; z
y = h[:5]; y.requires_grad and y.register_hook(torch.neg); z = y * 2; h[0]; z
h + torch.inference_mode()(h.sum)().clone() | h + nn.Parameter(torch.ones(n, d)).detach()
y = F.dropout(h).relu(); torch.isclose(y[:3].sum(), y.flipud()[-3:].sum())
y = F.dropout(h.relu()); torch.isclose(y[5:8].sum(), y[4:9].flipud()[1:4].sum())
y = h + torch.randn_like(h); torch.isclose(y[ids], (y * 2)[ids] / 2)
y = h.view(-1)[3:]; z = h.t(); y[:4] *= 2; z | y = h.relu(); y.data[:, 0] = 0; y
y = h[:, np.int64(1)]; h.add_(1); y | y = h[:, np.int64(1)]; y.add_(1); h
h[:, torch.tensor(1)].add_(1); h
y = torch.einsum("nd->dn", h); y.add_(1); h | y = torch.einsum("nd->nd", h); h.add_(1); y
y = h.positive(); h.add_(1); y | y = h.conj_physical(); y.add_(1); h | y = h.contiguous(); y += 1; h
y = h.t().contiguous(); y += 1; h | y = h.t().reshape(-1); y += 1; h | y = h.reshape(-1); y += 1; h
y = h.t().to(memory_format=torch.contiguous_format); y += 1; h | y = h.double(); y += 1; h
y = F.dropout(h, 0.5, False); y += 1; h | y = F.dropout1d(t, 0.5, False); y += 1; h
y = h.expand(2, n, d); h += 1; y[1] | y = t.diagonal(0, 1, 2); h += 1; y | h.unsqueeze_(1); h
y = h + col; col.detach().add_(1); y | y = h.detach()[ids]; ids.add_(1); y
y = h + v; v.data.mul_(2); y
y = h[:2].sum(); h += y; h | y = h[:2].sum(); h[:, 0] += y; h
torch.add(h.detach(), 1, out=g.detach()); g
y = F.dropout(h.relu(), 1e-12); y[:, 0] += 1; y | y = h[[1, 2]]; y += 1; h | y = h[1:]; h[2:] = 0; y
y = utils.scatter(h[ids] * col, ids, dim_size=n).sum(); h[:, 0] += 1; h + y
y = torch.cat([ids[:, None].expand(n, d), h]); y[:2] = 0.5; y | h.index_put_((g > 0,), v[0]); h
y = torch.no_grad()(torch.cat)([h, g]); y[:1] = v; y
h * torch.no_grad()(lambda: h[ids])().requires_grad
h * torch.no_grad()(lambda: utils.scatter(h, ids))().requires_grad | torch.no_grad()(h.mul_)(2); h
a = torch.eye(n).double().to_sparse(); y = a @ h.detach(); a.values().mul_(2); y
a = torch.eye(n).double().to_sparse_csr(); y = a @ h.detach(); a.mul_(2); y
""")

EXTENSIONS = {
    "torch_scatter": cases("""
ext.scatter(h[src], dst, 0, dim_size=n) | ext.scatter_mean(h[src], dst, 0, dim_size=n)
ext.scatter_max(h[src].relu(), dst, 0, dim_size=n)[0] | ext.scatter_min(t[src], dst, 0, None, n)[0]
h.index_add(0, dst, ext.scatter_softmax(h[src], dst, 0, n) * g[src])
ext.scatter_max(h[src], dst, 0, dim_size=n)[1]
ext.segment_csr(h[src], ptr_dst) | ext.segment_csr(h[src], ptr_dst, reduce="mean")
ext.segment_csr(h[src].relu(), ptr_dst, reduce="max") | ext.segment_coo(h[src], dst, dim_size=n)
ext.segment_csr(ext.gather_csr(h, ptr_dst) * g[src], ptr_dst)
ext.scatter_mul(h[src], dst, 0, None, n)
ext.gather_csr(h, ptr_dst.clamp(min=2))[2:]
"""),
    "torch_sparse": [
        f"ext.SparseTensor(row=dst, col=src, value={value}, sparse_sizes=(n, n)).matmul(h, {how!r})"
        for value in ("None", "col[src, 0]")
        for how in ("sum", "mean", "max", "min")
    ],
    "pyg_lib": cases("""
ext.ops.softmax_csr(h[src].float(), ptr_dst).double().round(decimals=2)
ext.ops.segment_matmul(h, torch.tensor([0, 2, 2, n]), torch.stack([w, w.t(), -w]))
"""),
}

MODULES = {
    "rnn cell": (lambda d: nn.RNNCell(d, 3), "module(h)"),
    "gru cell": (lambda d: nn.GRUCell(d, d), "module(h, g)"),
    "lstm cell": (lambda d: nn.LSTMCell(d, d), "module(h, (g, h))"),
    "gru": (lambda d: nn.GRU(d // 2, 3, 2, batch_first=True), "module(t)[0]"),
    "lstm": (lambda d: nn.LSTM(d, 3, bidirectional=True), "module(torch.stack([h, g]))[1][1]"),
    "attention": (lambda d: nn.MultiheadAttention(d // 2, 1, batch_first=True), "module(t, t, t)"),
    "encoder": (lambda d: nn.TransformerEncoderLayer(d, 2, 4, 0), "module(torch.stack([h, g]))"),
    "instance norm": (lambda d: nn.InstanceNorm1d(2, affine=True), "module(t)"),
}


class Sandwich(nn.Module):
    """A layer, and then a case. With `by_row`, results are turned so that their rows come first."""

    def __init__(self, case, width, by_row, module=None, **names):
        super().__init__()
        self.conv, self.lin, self.module = SAGEConv(WIDTH, width), nn.Linear(width, width), module
        self.w, self.v = nn.Parameter(torch.randn(width, width)), nn.Parameter(torch.randn(width))
        self.case, self.by_row, self.names = case, by_row, lambda: NAMES | names

    def forward(self, x, edge_index):
        h, (src, dst), n, d = self.conv(x, edge_index), edge_index, len(x), len(self.v)
        names = self.names() | {"h": h, "g": (2 * h).sin(), "t": h.view(n, 2, -1), "n": n, "d": d}
        names |= {"w": self.w, "v": self.v, "lin": self.lin, "module": self.module}
        names |= {"col": x[:, 0, None].cos(), "ids": torch.arange(n) * 7 % 5, "src": src}
        names |= {"ptr": torch.tensor([0, 2, 2, 9, n]), "steps": torch.tensor([-1.0, 0.5]).double()}
        names |= {"dst": dst, "ptr_dst": torch.searchsorted(dst, torch.arange(n + 1))}
        *statements, last = self.case.split("; ")
        try:
            exec("\n".join(statements), names)
            parts = tree_leaves(eval(last, names))
        finally:
            names.clear()  # or a cycle would keep the values
        if self.by_row:
            parts = [part.movedim(part.shape.index(n), 0) for part in parts]
        return [part[:3] if part.dim() else part for part in parts]


@functools.cache
def small_batch():
    batch = one_batch(sparse_graph(), (2, 2), seeds=(0, 3, 2, 399))
    assert batch.num_nodes % 2 == 0 and batch.num_nodes > 12
    return batch


def compare(case, width=6, by_row=False, infers=True, **parts):
    """Check `trim` and `inference` against the plain model, and return the layer's rows."""
    batch, model = small_batch(), shaken(Sandwich(case, width, by_row, **parts))
    trimmed = check(model, batch, lambda model, batch: model(batch.x, batch.edge_index))
    if infers:
        with torch.no_grad():
            expected = copy.deepcopy(model).eval()(batch.x, batch.edge_index)
        found = inference(model, batch, memory_budget="64KiB")
        torch.testing.assert_close(found, expected, equal_nan=True)
    return rows(trimmed)[0]


@pytest.mark.parametrize("case", BY_ROW)
def test_a_call_that_works_row_by_row_is_trimmed(case):
    assert compare(case, by_row=True) in range(1, small_batch().num_nodes)


@pytest.mark.parametrize("case", BY_ROW)
def test_the_same_call_is_exact_on_a_square_whose_columns_are_the_nodes(case):
    turned = "h = h.t().contiguous(); t = h.view(n, 2, -1)"
    compare(f"{turned}; {case}", small_batch().num_nodes, infers=False)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence", "ignore:index_reduce")
@pytest.mark.parametrize("case", MIXING + ODD_VALUES + WRITES)
def test_a_call_that_mixes_rows_or_shares_memory_is_exact(case):
    compare(case)
    compare(case, small_batch().num_nodes, infers=False)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("case", SPARSE)
def test_a_sparse_product_is_exact(case):
    edges = "torch.sparse_coo_tensor(torch.stack([dst, src]), col[src, 0], (n, n))"
    compare(f"edges = {edges}; {case}")


@pytest.mark.parametrize("name", MODULES)
def test_a_module_that_works_row_by_row_is_trimmed(name):
    make, case = MODULES[name]
    assert compare(case, by_row=True, module=make(6)) == small_batch().batch_size


@pytest.mark.parametrize(
    ("make", "case"),
    [
        (lambda: nn.GRU(6, 3), "module(h)"),
        (lambda: nn.LSTM(3, 3), "module(t)"),
        (lambda: nn.MultiheadAttention(6, 2), "module(h, g, g)"),
        (lambda: nn.TransformerEncoderLayer(3, 1, 4, 0), "module(t)"),
        (lambda: nn.BatchNorm1d(6), "module(h) + module(g)"),
        (lambda: nn.BatchNorm1d(6), "y = module.eval()(h); module.train()(g); y"),
        (lambda: nn.InstanceNorm1d(2, track_running_stats=True), "module(t)"),
        (lambda: nn.Embedding(6, 3, max_norm=0.5), "module(h.argmax(1))"),
    ],
)
def test_a_module_that_mixes_rows_is_exact(make, case):
    compare(case, module=make())


@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name, own in EXTENSIONS.items() for case in own]
)
def test_an_operator_of_an_extension_is_exact(name, case):
    compare(case, ext=pyg_extension(name))


def pointwise_cases():
    """Return a call of each function that torch tags as pointwise, with operands that it takes."""
    found, h = [], torch.rand(3, 2, dtype=torch.float64)
    for home in ("torch", "torch.special"):
        for name in dir(eval(home)):
            if name.startswith("_") or name.endswith("_") or not calls._is_pointwise(name):
                continue
            for operands in ("h", "h, g", "h, g, h", "h.long(), g.long()", "2, h"):
                case = f"{home}.{name}({operands})"
                try:
                    result = eval(case, {"torch": torch, "h": h, "g": h})
                except (TypeError, RuntimeError):
                    continue
                if getattr(result, "shape", None) == h.shape:
                    found.append(case)
                    break
    return found


def test_every_pointwise_function_is_trimmed():
    found = pointwise_cases()
    assert len(found) > 100
    for start in range(0, len(found), 20):
        case = f"h = h.detach(); g = g.detach(); [{', '.join(found[start : start + 20])}]"
        assert compare(case, by_row=True) == small_batch().batch_size, case
