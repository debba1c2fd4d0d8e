"""From a word on a command line to a dataset."""

import os
from pathlib import Path

from torch_geometric.data import HeteroData

from gpusample.datasets._dataset import Dataset
from gpusample.datasets._kinds import is_torch_file
from gpusample.datasets._npz import npz
from gpusample.datasets._ogb import DEFAULT_ROOT, NAMES, folder_of, ogb
from gpusample.datasets._reverses import add_reverse_relations
from gpusample.datasets._saved import read_saved
from gpusample.datasets._synthetic import products_twin, synthetic
from gpusample.datasets._tables.graph import tables
from gpusample.datasets._tables.opening import is_table


def resolve(
    name_or_path: str | os.PathLike[str],
    root: str | os.PathLike[str] = DEFAULT_ROOT,
    *,
    download: bool = False,
    reverse_relations: bool = False,
) -> Dataset:
    """Load a dataset by its name or its path.

    Args:
        name_or_path: "synthetic", "products-twin", "products-twin:SCALE", a name that `ogb` takes,
            or the path of an `.npz` file, of a `Data` from `torch.save`, or of a table of edges.
        root: As for `ogb`.
        download: As for `ogb`.
        reverse_relations: As for `ogb` and `npz`.
    """
    word = os.fspath(name_or_path)
    if word == "synthetic":
        return synthetic()
    if word == "products-twin":
        return products_twin()
    if word.startswith("products-twin:"):
        return products_twin(_scale(word))
    if word in NAMES:
        return ogb(word, root, download=download, reverse_relations=reverse_relations)
    if is_table(path := Path(word).expanduser()):
        return tables(word)
    if path.is_file() and is_torch_file(path):
        dataset = read_saved(path, mapped=False)
        if reverse_relations and isinstance(dataset.data, HeteroData):
            add_reverse_relations(dataset.data)
        return dataset
    if word.endswith(".npz") or path.is_file():
        return npz(word, reverse_relations=reverse_relations)
    raise ValueError(
        f"unknown dataset {word!r}; give the path of a table, an .npz file or a saved Data, "
        f"or one of synthetic, products-twin[:SCALE], {', '.join(NAMES)}"
    )


def input_paths(source: object, root: str | os.PathLike[str]) -> list[Path]:
    """The files and folders that are read for a dataset's name, a path, or a dict of paths."""
    if isinstance(source, dict):
        return [path for own in source.values() for path in input_paths(own, root)]
    if not isinstance(source, str | os.PathLike):
        return []
    word = os.fspath(source)
    if word in NAMES:
        return [folder_of(word, Path(root))]
    return [Path(word)] if os.path.exists(os.path.expanduser(word)) else []


def _scale(word: str) -> float:
    try:
        return float(word.partition(":")[2])
    except ValueError:
        raise ValueError(f"the scale in {word!r} is no number; write products-twin:0.1") from None
