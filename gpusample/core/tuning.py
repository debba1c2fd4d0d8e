"""Constants that trade time for memory. None of them changes a batch.

They are read at the time of use, so that tests and the benchmark's sweep can replace them.
"""

import torch

GROUP_SIZE = 16  # batches per launch: the first hops of a single batch cannot fill a GPU
GROUP_BYTES = 2**31  # groups shrink until their workspace is no larger
WARM_LOADERS = 3  # that keep a workspace between epochs: one each to train, validate and test
BLOCK_SIZE = 256  # threads per block; a multiple of 32
PCIE_BLOCKS = 64  # for a launch that reads the host: they fill PCIe, and leave the GPU to a model

WIDE_IDS_FROM = 2**31  # node count from which ids take 64 bits
WIDE_OFFSETS_FROM = 2**31  # edge count from which offsets and edge ids do

DENSE_TABLE_NODES = 2**22  # a node table is an array up to this many nodes,
DENSE_TABLE_RATIO = 8  # or up to this many times a batch's nodes; beyond both it is a hash table
FRONT_RATIO = 2  # a GPU's node table gets a small table in front if it is this many times larger

SHORT_ROW = 64  # up to this fanout, rows have a fixed stride and Floyd's draws need no table
SHORT_ROW_SLOTS = 2**25  # a step with a larger bound gets the slots that calibration batches need
LONG_ROW_SLOTS = 2**20  # that limit for larger fanouts and -1, whose bounds are loose
BUFFER_MARGIN = 1.5  # a measured step gets this many times the slots that it has needed,
BUFFER_SPARE = 64  # and so many more
SCANNED_ROW = 256  # disjoint induced batches search longer rows for their nodes
LABOR_PIECE = 1024  # edges of a row that one warp reads
LABOR_SPARE = 6  # cells that a row's shortlist has beyond twice the fanout

CHUNK_EDGES = 2**23  # edges handled at a time during set-up
CHUNK_BYTES = 2**27  # attribute bytes copied at a time

CPU_THREADS = 8  # at most; memory bandwidth is used up well before large machines' cores
THREADED_BATCH_BYTES = 2**20  # smaller batches are made faster than they are handed over


def cpu_threads() -> int:
    """Return the threads to use, by `torch.set_num_threads`, which torchrun already lowers."""
    return min(torch.get_num_threads(), CPU_THREADS)
