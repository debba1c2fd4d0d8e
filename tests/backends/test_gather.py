"""The CUDA gather against torch's indexing: rows of every width, from the device and the host."""

import pytest
import torch

from gpusample import GPUNeighborLoader
from gpusample.backends.cpu import finish
from gpusample.backends.protocol import GATHER, Job
from gpusample.backends.select import backend_for
from gpusample.storage.stores import DenseStore, RowCache
from support.graphs import random_graph

WIDTHS = [1, 2, 3, 4, 6, 8, 12, 15, 16, 17, 18, 20, 24, 30, 31, 32, 33, 40, 100, 1433, 4 * 1433]
NODES = 50


def random_rows(width, generator, skip=0):
    """Return flat rows after `skip` bytes. No byte is zero or the virtual GPU's poison."""
    return torch.randint(1, 99, (skip + NODES * width,), generator=generator, dtype=torch.uint8)


def gather(store, index, layout, skip, device):
    """Gather rows of a store, and check that nothing is written beside the output."""
    backend, rows = backend_for(device), layout[-1] if layout else len(index)
    size, index = rows * store.row_bytes, index.to(device)
    out = torch.full((skip + size + 16,), 255, dtype=torch.uint8, device=device)
    address = out.data_ptr() + skip
    write = backend.writer([store.job._replace(alignment=address)], [len(layout) // 2])
    write([address], [(index.data_ptr(), 8)], [(rows, layout)])
    before, found, after = out.cpu().split([skip, size, 16])
    assert (before == 255).all() and (after == 255).all()
    return found.view(rows, -1)


def padded(rows):
    """Return rows padded as the layout (2, 5, len, len + 7) says."""
    zeros = rows.new_zeros(4, rows.size(1))
    return torch.cat([rows[:2], zeros[:3], rows[2:], zeros])


@pytest.mark.parametrize("width", WIDTHS)
def test_the_gather_equals_indexing_at_every_width_and_alignment(cuda, tune, width):
    tune(BLOCK_SIZE=32)  # so that there are several tiles
    generator = torch.Generator().manual_seed(width)
    for source_skip, out_skip, count in [(0, 0, 37), (0, 0, 2), (4, 0, 5), (1, 0, 5), (0, 8, 5)]:
        flat = random_rows(width, generator, source_skip)
        rows = flat[source_skip:].view(NODES, width)
        store = DenseStore(flat.to(cuda)[source_skip:].view_as(rows), backend_for(cuda), "")
        index = torch.randint(NODES, (count,), generator=generator)
        index[0], index[-1] = NODES - 1, 0  # where a load could pass an end of the source
        assert torch.equal(gather(store, index, (), out_skip, cuda), rows[index])
        layout = 2, 5, count, count + 7
        assert torch.equal(gather(store, index, layout, out_skip, cuda), padded(rows[index]))


def behind_a_cache(rows, cached, device):
    backend, hot = backend_for(device), None
    if cached:
        hot = RowCache(-torch.arange(NODES), cached, rows.shape[1:], rows.dtype, backend)
        hot.fill(rows.__getitem__)
    return DenseStore(rows.pin_memory(), backend, "", hot)


@pytest.mark.parametrize("cached", [0, 20, 49, NODES])
@pytest.mark.parametrize("width", [1, 6, 8, 20, 48, 1433])
def test_the_gather_reads_host_rows_behind_a_cache(cuda, tune, width, cached):
    tune(BLOCK_SIZE=32, PCIE_BLOCKS=2)
    generator = torch.Generator().manual_seed(width)
    rows = random_rows(width, generator).view(NODES, width)
    store, hits = behind_a_cache(rows, cached, cuda), 0
    for count in (2, 41, 150):  # a warp takes one row, some, or 32 several times
        index = torch.randint(NODES, (count,), generator=generator)
        assert torch.equal(gather(store, index, (), 0, cuda), rows[index])
        layout = 2, 5, count, count + 7
        assert torch.equal(gather(store, index, layout, 0, cuda), padded(rows[index]))
        hits += 2 * int((index < cached).sum())
    assert not cached or int(store.cache.kernel_hits) == hits


def test_only_missing_rows_cross_pcie_in_a_small_grid(virtual_gpu, tune, monkeypatch):
    gpu, device = virtual_gpu(), torch.device("cuda", 0)
    tune(BLOCK_SIZE=32, PCIE_BLOCKS=2)
    rows = random_rows(2048, torch.Generator().manual_seed(0)).view(NODES, -1)
    store, launcher, grids = behind_a_cache(rows, 45, device), backend_for(device)._plain, {}
    launch = launcher.launch

    def noting(name, grid, *rest):
        grids[name] = grid[0]
        launch(name, grid, *rest)

    monkeypatch.setattr(launcher, "launch", noting)
    assert torch.equal(gather(store, torch.arange(NODES), (), 0, device), rows)
    assert grids == {"finish_batch": NODES, "fetch_rows": 2}
    assert gpu.stats.pcie_bytes == {"fetch_rows": 5 * 2048}


@pytest.mark.parametrize(
    ("row_bytes", "out", "piece"),
    [(400, 0, 16), (5732, 0, 16), (17, 0, 16), (12, 0, 4), (40, 8, 8)],
)
def test_a_thread_stores_the_widest_piece(virtual_gpu, row_bytes, out, piece):
    virtual_gpu()
    from gpusample.backends.cuda.backend import launches

    (launch,) = launches([Job(GATHER, row_bytes, source=512, alignment=512 + out)], [0])
    tiles, _ = launch.pack([512 + out], [(512, 4)], [(2**14, ())], 256)
    assert tiles == 16 * row_bytes // piece


@pytest.mark.parametrize("pad", [False, True])
def test_many_narrow_attributes_share_a_call_on_the_cpu(monkeypatch, pad):
    data, calls, gather = random_graph(300, 3000), [], finish.gather_rows
    for size in range(1, 70):
        data[f"a{size}"] = torch.randint(1, 256, (300, size), dtype=torch.uint8)
    loader = GPUNeighborLoader(data, [4, 4], batch_size=20, pad=pad, device="cpu", seed=0)
    monkeypatch.setattr(finish, "gather_rows", lambda *given: calls.append(gather(*given)))
    batch = loader(range(20))
    assert len(calls) == (3 + 2 if pad else 2)  # for the nodes and the edges, or their hops
    monkeypatch.setattr(finish, "_BYTES_PER_CALL", 2**14)
    for found in (batch, loader(range(20))):
        real = found.pad_node_mask[:, None] if pad else 1
        for size in range(1, 70):
            assert torch.equal(found[f"a{size}"], data[f"a{size}"][found.n_id] * real)
