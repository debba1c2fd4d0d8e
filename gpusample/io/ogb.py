"""OGB's node classification datasets: their download, folders, caches and conventions.

The `ogb` package supplies only its table of addresses. Left to itself, it prompts, deletes folders,
downloads unasked, asks a server for its own latest version, and fails to load its cache with torch
2.6 and later.
"""

import csv
import http.client
import importlib.util
import os
import sys
import urllib.request
import zipfile
import zlib
from pathlib import Path
from pickle import PickleError

from torch import Tensor
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from tqdm.auto import tqdm

from gpusample.core.files import replacing, save
from gpusample.io.arrays import DISK_FULL, Sink
from gpusample.io.dataset import SPLITS, Dataset
from gpusample.io.npz import load_safely
from gpusample.io.ogb_files import SPLIT_NAMES, TARGET_TYPE, TYPED_KEYS, Fields, RawFiles
from gpusample.io.reverses import add_reverse_edges
from gpusample.io.task import check_disjoint
from gpusample.pyg.graph import read_structure
from gpusample.storage.csr import check_ids

_TIMEOUT_SECONDS = 60  # of silence, not for the whole transfer
_BLOCK_BYTES = 1 << 20
NAMES = ("ogbn-arxiv", "ogbn-products", "ogbn-papers100M", "ogbn-mag")
DEFAULT_ROOT = "data"
_CACHE = Path("processed", "geometric_data_processed.pt")
_UNREADABLE = (
    OSError,
    EOFError,
    PickleError,
    zlib.error,
    RuntimeError,
    ValueError,
    TypeError,
    LookupError,
)


def ogb(
    name: str,
    root: str | os.PathLike[str] = DEFAULT_ROOT,
    *,
    download: bool = False,
    reverse_relations: bool = False,
) -> Dataset:
    """Load an OGB dataset with its official split. Needs the `ogb` extra.

    `x` is row-major float32. `y` and `year` are 1-D int64, and `y` is -1 where a node has no label.
    Edges are as OGB gives them: ogbn-products has both directions, and the others have one.

    Args:
        name: "ogbn-arxiv", "ogbn-products", "ogbn-papers100M" or "ogbn-mag" (a `HeteroData`).
        root: The folder that holds `ogbn_arxiv/` and the like: OGB's own `root`, cache included.
        download: Fetch the dataset if it is not there. Otherwise that is a `FileNotFoundError`.
        reverse_relations: Add (b, rev_r, a) for each relation (a, r, b) of ogbn-mag.
    """
    if name not in NAMES:
        raise ValueError(f"unknown OGB dataset {name!r}; choose one of {', '.join(NAMES)}")
    dataset = read_ogb(name, Path(root), download, Sink())
    if reverse_relations and dataset.target_type is not None:
        add_reverse_edges(dataset.data)
    return dataset


def read_ogb(name: str, root: Path, download: bool, sink: Sink) -> Dataset:
    """Read an OGB dataset from its cache or its raw files.

    Only a read into memory writes the cache. Any other leaves OGB's folder as it is.
    """
    metadata = _metadata(name)
    folder = _find_folder(name, root, metadata, download)
    files, cache = RawFiles(folder, metadata, sink), folder / _CACHE
    try:
        # Mapping the cache beats parsing text, but not unpacking an archive.
        cached = cache.exists() and (sink.in_memory or not files.archive.exists())
        fields = _read_cache(cache, mapped=not sink.in_memory) if cached else files.graph()
        dataset = _dataset(name, fields, files.split(), int(metadata["num classes"]))
        _check_ids(dataset, edges=sink.in_memory)  # `prepare` checks edges as it sorts them
        if sink.in_memory and not cached:
            _write_cache(cache, fields | files.unused(fields))
        if sink.in_memory:  # ogb caches tables column-major, which makes row gathers slow
            dataset.data.contiguous()
        return dataset
    except _UNREADABLE as error:
        if getattr(error, "errno", None) in DISK_FULL:
            raise
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise OSError(
            f"cannot read {name} from {folder} ({reason}); if {_CACHE} is there, remove it; "
            "if not, check that the folder is complete and writable, or download the dataset again"
        ) from error


def from_object(source: InMemoryDataset) -> Dataset:
    """Convert OGB's own `PygNodePropPredDataset` to a `Dataset`."""
    ids_by_name = source.get_idx_split()
    split = [ids_by_name[name] for name in SPLIT_NAMES]
    if source.name in NAMES:
        split = [ids[TARGET_TYPE] if isinstance(ids, dict) else ids for ids in split]
        return _dataset(source.name, source[0].to_dict(), split, source.num_classes)
    train, val, test = split  # any other dataset is taken as it is
    return Dataset(source.name, source[0], train, val, test, source.num_classes)


def _metadata(name: str) -> dict[str, str]:
    """Return the dataset's column in OGB's table of addresses and versions."""
    # Importing ogb starts a thread that goes online and can keep Python from exiting.
    package = importlib.util.find_spec("ogb")
    if not package or not package.origin:
        raise ImportError("OGB datasets need the ogb package; run `pip install ogb`", name="ogb")
    with (Path(package.origin).parent / "nodeproppred/master.csv").open(newline="") as table:
        return {row[""]: row[name] for row in csv.DictReader(table)}


def folder_of(name: str, root: Path) -> Path:
    """Return the folder that a dataset is in, or would be downloaded to."""
    folder = root.expanduser() / name.replace("-", "_")
    preferred = folder.with_name(f"{folder.name}_pyg")
    return preferred if preferred.exists() else folder


def _find_folder(name: str, root: Path, metadata: dict[str, str], download: bool) -> Path:
    """Return the dataset's folder, downloading it if allowed. It must have OGB's release file."""
    folder = folder_of(name, root)
    release = folder / f"RELEASE_v{metadata['version']}.txt"

    # Empty folders are what a download by ogb itself leaves when it fails.
    if not release.exists() and all(path.is_dir() for path in folder.rglob("*")):
        if not download:
            raise FileNotFoundError(
                f"{name} is not in {folder.absolute()}; set the root to where it is, "
                "or ask for it with download=True (--download on the command line)"
            )
        download_folder(metadata["url"], metadata["download_name"], folder)
    if not release.exists():
        raise FileNotFoundError(
            f"{folder} has no {release.name}, so it is incomplete or from another release; "
            f"move it away and download {name} again"
        )
    return folder


def _read_cache(cache: Path, mapped: bool) -> Fields:
    match load_safely(cache, mapped):
        case (Data() as data, *_) if "edge_index" in data or "edge_index_dict" in data:
            return dict(data.to_dict())
    raise ValueError("its cache holds no graph with edges")


def _write_cache(cache: Path, fields: Fields) -> None:
    """Save the same cache file as OGB's own class would."""
    cache.parent.mkdir(exist_ok=True)
    save((Data(**fields), None), cache)


def _dataset(name: str, fields: Fields, split: list[Tensor], num_classes: int) -> Dataset:
    """Build a `Dataset` from OGB's fields. Large ones keep their layout, to save a copy."""
    if "num_nodes_dict" not in fields:
        data, target = Data(), None
        nodes, values = data, dict(fields)
    else:
        data, target = HeteroData(), TARGET_TYPE
        for node_type, count in fields["num_nodes_dict"].items():
            data[node_type].num_nodes = int(count)
        for edge_type, edge_index in fields["edge_index_dict"].items():
            data[edge_type].edge_index = edge_index
        nodes = data[target]
        values = {key: fields[theirs][target] for key, theirs in TYPED_KEYS.items()}
    nodes.x = values.pop("x").float()
    for theirs, ours in ("y", "y"), ("node_year", "year"):
        if theirs in values:
            nodes[ours] = values.pop(theirs).reshape(-1).nan_to_num(-1).long()
    nodes.update(values)
    nodes.num_nodes = count = int(nodes.num_nodes)
    for key in ("x", "y", "year"):
        if key in nodes and len(nodes[key]) != count:
            raise ValueError(f"{key} has {len(nodes[key]):,} entries for {count:,} nodes")
    if nodes.x.dim() != 2:
        raise ValueError(f"x has shape {list(nodes.x.shape)}, and not a row for each node")
    train, val, test = split
    return Dataset(name, data, train, val, test, num_classes, target)


def _check_ids(dataset: Dataset, edges: bool) -> None:
    """Check the split's ids and the edges' dtype, and with `edges` the edges' ids too."""
    structure, target = read_structure(dataset.data), dataset.target_type
    count = structure.shape.num_nodes[structure.node_type(target, "target_type")]
    for key in SPLITS:
        check_ids(getattr(dataset, key), count, key, target)
    check_disjoint({key: getattr(dataset, key) for key in SPLITS})
    if not edges:
        return
    for edge_list in structure.edges:
        assert isinstance(edge_list.content, tuple)
        for end in edge_list.content:
            check_ids(end.ids, end.num_nodes, end.label, end.node_type)


def download_folder(url: str, member: str, target: Path) -> None:
    """Download the zip archive at `url`, and unpack its folder `member` as `target`.

    `target` must be absent or hold no files. It appears by one rename, so whatever stops a download
    leaves nothing that the next one could take for the dataset.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    print(f"Downloading {url} to {target}", file=sys.stderr)
    with replacing(target) as draft:
        archive, scratch = draft.with_name("archive.zip"), draft.with_name("unpacked")
        unpacked = scratch / member
        try:
            _fetch(url, archive)
            with zipfile.ZipFile(archive) as contents:
                contents.extractall(scratch)
            if not unpacked.is_dir():
                raise OSError(f"the archive has no folder {member!r}")
        except (OSError, http.client.HTTPException, zipfile.BadZipFile, zlib.error) as error:
            raise OSError(
                f"cannot download {url} ({error}); try again, or unpack it yourself as {target}"
            ) from error
        for empty in sorted(target.rglob("*"), reverse=True):
            empty.rmdir()
        unpacked.rename(draft)


def _fetch(url: str, file: Path) -> None:
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, file.open("wb") as out:
        size = int(response.headers.get("Content-Length", 0))
        with tqdm(total=size or None, unit="B", unit_scale=True, disable=None) as bar:
            while block := response.read(_BLOCK_BYTES):
                bar.update(out.write(block))
        if out.tell() < size:
            raise OSError(f"the connection closed after {out.tell():,} of {size:,} bytes")
