"""Batches in a form that is short, equal on every device, and tells which field has changed."""

import hashlib

import numpy as np
import torch

from support.compare import fields


def _spelled_out(value):
    """The kind of a value, and all the rest of it."""
    if isinstance(value, np.ndarray):
        return f"numpy {value.dtype}", (value.shape, value.tolist())
    if not isinstance(value, torch.Tensor):
        return type(value).__name__, value
    kind, entries = str(value.dtype), None
    if value.layout != torch.strided:
        kind, entries, value = f"{kind} {value.layout}", value._nnz(), value.to_dense()
    return kind.replace("torch.", ""), (tuple(value.shape), entries, value.tolist())


def digest(batches):
    """For each name of a field, its dtypes and a hash of its types, shapes and values."""
    kinds, contents, classes = {}, {}, []
    for number, batch in enumerate(batches):
        classes.append(type(batch).__name__)
        for (owner, key), value in fields(batch).items():
            kind, content = _spelled_out(value)
            kinds.setdefault(key, set()).add(kind)
            contents.setdefault(key, []).append(repr((number, owner, kind, content)))
    result = {"(batches)": f"{len(classes)} {'/'.join(sorted(set(classes)))}"}
    for key in sorted(contents):
        hashed = hashlib.sha256("\n".join(sorted(contents[key])).encode()).hexdigest()
        result[key] = f"{'/'.join(sorted(kinds[key]))} {hashed[:10]}"
    return result
