"""Every Python snippet in the manual runs, and every link within it leads somewhere."""

import re
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch_geometric.nn import GraphSAGE

import gpusample
from support.ogb_folders import write_folder
from support.ranks import LOOPBACK

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def names(tmp_path, monkeypatch):
    """What the snippets take for granted, in a folder of their own and a group of one rank."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    write_folder(tmp_path / "data", "ogbn-arxiv")
    dataset = gpusample.datasets.synthetic(600, 6000, 8, 3)
    data = dataset.data
    loader = gpusample.GPUNeighborLoader(data, [3, 2], batch_size=300, shard=(0, 1))
    gpusample.prepare(dataset, "shared")
    given = {name: getattr(gpusample, name) for name in gpusample.__all__}
    given |= {"gpusample": gpusample, "numpy": numpy, "torch": torch, "dist": dist, "F": F}
    given |= {"data": data, "x": data.x, "y": data.y, "edges": data.edge_index}
    given |= {"train_idx": dataset.train_idx, **dict.fromkeys(("train", "val", "test"), data.y > 0)}
    given |= {"loader": loader, "model": GraphSAGE(8, 8, 2, 3).to(loader.device)}
    given |= {"folder": "shared", "rank": 0, "world_size": 1, "device": loader.device}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield given
    dist.destroy_process_group()


@pytest.mark.parametrize("page", [*filter(snippets, PAGES)], ids=lambda page: page.name)
def test_snippets_run(page, names):
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), names)


def test_the_messages_to_look_up_are_real():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "gpusample").rglob("*.py"))
    joined = re.sub(r'"\n\s*f?"', "", source)
    page = (ROOT / "docs" / "troubleshooting.md").read_text("utf-8")
    quoted = re.findall(r"^\| `(.*?)` \|", page, re.M)
    assert len(quoted) > 10 and [text for text in quoted if text not in joined] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
