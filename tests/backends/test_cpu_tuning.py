"""The tuning constants reach the compiled CPU sampler, so tests that set them try its paths."""

from gpusample import GPUNeighborLoader
from gpusample.backends.cpu.workspace import CpuWorkspace
from support.compare import assert_same
from support.graphs import random_graph

UNTOUCHED = -7


def test_short_row_chooses_between_the_search_and_the_hash_set(tune, monkeypatch):
    sets = []

    def watched(slots, make=CpuWorkspace._new_scratch):
        scratch = make(slots)
        scratch.seen[:] = UNTOUCHED
        sets.append(scratch.seen)
        return scratch

    def sample():
        batch = GPUNeighborLoader(random_graph(), [2], device="cpu", seed=0)(range(20))
        return batch, any((cells != UNTOUCHED).any() for cells in sets)

    monkeypatch.setattr(CpuWorkspace, "_new_scratch", staticmethod(watched))
    searched, used_before = sample()
    tune(SHORT_ROW=0)
    hashed, used_after = sample()
    assert (used_before, used_after) == (False, True)
    assert_same(hashed, searched)
