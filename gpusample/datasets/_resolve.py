"""From a word on a command line to a dataset."""

import os

from gpusample.datasets._dataset import Dataset
from gpusample.datasets._npz import npz
from gpusample.datasets._ogb import DEFAULT_ROOT, NAMES, ogb
from gpusample.datasets._synthetic import products_twin, synthetic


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
            or the path of an `.npz` file.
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
    if word.endswith(".npz") or os.path.isfile(os.path.expanduser(word)):
        return npz(word, reverse_relations=reverse_relations)
    raise ValueError(
        f"unknown dataset {word!r}; give the path of an .npz file or one of synthetic, "
        f"products-twin[:SCALE], {', '.join(NAMES)}"
    )


def _scale(word: str) -> float:
    try:
        return float(word.partition(":")[2])
    except ValueError:
        raise ValueError(f"the scale in {word!r} is no number; write products-twin:0.1") from None
