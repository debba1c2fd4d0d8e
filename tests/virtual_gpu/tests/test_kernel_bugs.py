"""The demo kernels give exact results, and every bug planted in them is caught."""

import numpy as np
import pytest
import torch

from virtual_gpu import KernelError, VirtualGPU

from .launcher import DEMO, launch


def scan(source, n=1000):
    values = torch.arange(n, device="cuda") * 7919 % 101 + 2**33
    out, totals = torch.empty_like(values), values.new_empty(-(-n // 256))
    launch(source, "block_scan", len(totals), 256, values, out, totals, n)
    expected = torch.nn.functional.pad(values, (0, -n % 256)).view(-1, 256).cumsum(1)
    assert torch.equal(out, expected.flatten()[:n])
    assert torch.equal(totals, expected[:, -1])


def insert(source, n=1000, slots=1024):
    ids = np.random.default_rng(0).integers(0, n // 2, n)
    keys = torch.full((slots,), -1, device="cuda")
    first = torch.full((slots,), 2**31 - 1, dtype=torch.int32, device="cuda")
    slot_of = first.new_empty(n)
    tensors = torch.from_numpy(ids).cuda(), keys, first, slot_of
    launch(source, "hash_insert", -(-n // 256), 256, *tensors, np.uint32(slots - 1), n)
    _, first_index, inverse = np.unique(ids, return_index=True, return_inverse=True)
    assert first[slot_of].tolist() == first_index[inverse].tolist(), "wrong result"


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def floyd(degree, k, seed):
    if degree <= k:
        return list(range(degree))
    picks = []
    for step, top in enumerate(range(degree - k, degree)):
        draw = mix(seed + step) * (top + 1) >> 64
        picks.append(top if draw in picks else draw)
    return picks


def sample(source, rows=101, k=10, seed=2**63 + 5):
    rng = np.random.default_rng(0)
    rowptr = np.r_[0, rng.integers(0, 60, rows).cumsum()]
    col = rng.integers(0, 40, rowptr[-1])
    graph = torch.tensor(rowptr, device="cuda"), torch.tensor(col, device="cuda")
    out = torch.empty(rows, k, dtype=torch.int64, device="cuda")
    distinct = torch.empty(rows, dtype=torch.int32, device="cuda")
    launch(
        source, "warp_sample", -(-rows // 8), 256, *graph, out, distinct, np.int32(k), seed, rows
    )
    for row, (got, count) in enumerate(zip(out.tolist(), distinct.tolist(), strict=True)):
        neighbors = col[rowptr[row] : rowptr[row + 1]]
        expected = neighbors[floyd(len(neighbors), k, seed + row * 32)].tolist()
        assert got == expected + [-1] * (k - len(expected))
        assert count == len(set(expected))


def planted(old, new):
    assert DEMO.count(old) == 1
    return DEMO.replace(old, new)


STORE = "if (i < n) out[i] = v;"
BARRIER = "__syncthreads();"
MINIMUM = "atomicMin(&first[s], (int)i);"
EXCHANGE = (
    "__shared__ i64 t[BLOCK]; t[threadIdx.x ^ 1] = v; __syncwarp();"
    "if (i < n) out[i] = ((volatile i64*)t)[threadIdx.x ^ 1]; {} t[threadIdx.x] = 0;"
)
HALF_SET = "__shared__ int z[4]; if (!threadIdx.x) z[0] = n; __syncthreads(); v += z[lane & 3];"

# name: (case, old text, new text, message)
BUGS = {
    "missing __syncthreads": (scan, BARRIER, "", r"cu:2[57],.*shared memory"),
    "missing __syncwarp": (scan, STORE, EXCHANGE.format(""), "cu:28,.*race on shared"),
    "write off by one": (scan, STORE, "if (i <= n) out[i] = v;", "cu:28,.*write.*out of bounds"),
    "read off by one": (scan, "i < n ? in", "i <= n ? in", "cu:20,.*read.*out of bounds"),
    "shared overrun": (scan, "part[BLOCK / 32]", "part[BLOCK / 32 - 1]", "cu:25,.*out of bounds"),
    "uninitialised global": (scan, "i < n ? in", "i < n ? out", "cu:20,.*never written"),
    "uninitialised shared": (scan, STORE, HALF_SET + STORE, "cu:28,.*has not written"),
    "barrier under a branch": (scan, BARRIER, f"if (warp > 3) {BARRIER}", "ever|shared memory"),
    "two barriers": (scan, BARRIER, f"if (warp & 1) {BARRIER}\nelse {BARRIER}", "divergent"),
    "int32 overflow": (scan, STORE, "if (i < n) out[i] = (int)i * 4000000;", "cu:28,.*overflow"),
    "non-atomic min": (insert, MINIMUM, "if (i < first[s]) first[s] = i;", "cu:44,.*race on glob"),
    "non-atomic CAS": (
        insert,
        "atomicCAS(&keys[s], EMPTY, key);",
        "keys[s]; if (old == EMPTY) keys[s] = key;",
        "cu:40,.*race on global",
    ),
    "endless probe": (insert, "s = (s + 1) & mask;", "", "cu:40,.*endless loop"),
    "shuffle under a branch": (
        sample,
        "__shfl_sync(FULL, draw, t)",
        "lane < k ? __shfl_sync(FULL, draw, t) : 0",
        "warp diverged between lines 6[01] and 6[01]",
    ),
    "shuffle from an exited lane": (
        sample,
        "if (row >= rows) return;",
        "if (row >= rows || lane > 4) return;",
        "cu:60,.*inactive lane",
    ),
}


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("case", [scan, insert, sample])
def test_correct_kernels_pass(case, check):
    with VirtualGPU(check=check):
        for _ in range(5):  # each launch has its own schedule
            case(DEMO)


def test_syncwarp_orders_shared_memory(gpu):
    for _ in range(5):
        scan(planted(STORE, EXCHANGE.format("__syncwarp();")))


@pytest.mark.parametrize("name", BUGS)
def test_planted_bug_raises(gpu, name):
    case, old, new, message = BUGS[name]
    with pytest.raises(KernelError, match=message):
        case(planted(old, new))
    case(DEMO)  # the fault has left the runner usable


def test_order_dependent_result_is_exposed(gpu):
    with pytest.raises(AssertionError, match="wrong result"):
        insert(planted("atomicMin(", "atomicExch("))
