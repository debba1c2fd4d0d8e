"""Runs walks on the CPU: in short calls, and on several threads if they are many."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gpusample.backends.cpu import walk
from gpusample.backends.cpu.native import call
from gpusample.backends.cpu.rows import Csr
from gpusample.core import tuning
from gpusample.core.cancel import cancel_on, stop_if_cancelled
from gpusample.core.graph import Relation
from gpusample.core.walks import Bias

_STEPS_PER_THREAD = 2**16


class Walker:
    """The walks of one relation under one bias. It fills arrays whose first column is given."""

    def __init__(self, relation: Relation, bias: Bias | None = None) -> None:
        self._rows = Csr.of(relation)
        self._bias = bias and Bias._make(map(np.uint64, bias))
        self._variant = relation.offsets.dtype, relation.sources.dtype, bias is None

    def fill(self, key: int, out: np.ndarray, begin: int, stop: int) -> None:
        """The rows [begin, stop), on this thread."""
        given = self._variant, self._rows, self._bias, np.uint64(key), out
        step, scratch = 1, np.empty((3, walk.BLOCK_WALKS), np.int64)
        while begin < stop:
            stop_if_cancelled()
            begin, step = call(walk.walk, *given, begin, step, stop, scratch)

    def fill_all(self, key: int, out: np.ndarray) -> None:
        threads = min(tuning.cpu_threads(), out.size // _STEPS_PER_THREAD, len(out))
        if threads <= 1:
            return self.fill(key, out, 0, len(out))
        self.fill(key, out, 0, 1)  # compiles where Ctrl-C can stop it
        cuts = [1 + (len(out) - 1) * thread // threads for thread in range(threads + 1)]
        cancelled = threading.Event()
        with ThreadPoolExecutor(threads, "gpusample", cancel_on, (cancelled,)) as pool:
            try:
                list(pool.map(lambda *span: self.fill(key, out, *span), cuts[:-1], cuts[1:]))
            finally:
                cancelled.set()
