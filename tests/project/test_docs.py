"""Every Python snippet in the manual runs, and every link within it leads somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.ogb_folders import write_folder
from support.ranks import DEADLINE, LOOPBACK

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def script(page):
    return "\n".join(snippets(page))


def run(page):
    """Run a page's snippets as one script, and return the names that it sets."""
    names = {"__name__": "__main__"}
    if "datasets.ogb(" in script(page):  # which then has nothing to download
        write_folder(Path("data").absolute(), "ogbn-arxiv")
    exec(compile(script(page), page.name, "exec"), names)
    return names


def run_under_torchrun(page):
    Path("train.py").write_text(script(page), "utf-8")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    environment["CUDA_VISIBLE_DEVICES"] = ""  # a machine with one GPU has none for the second rank
    with subprocess.Popen([*command, "train.py"], env=environment) as job:
        try:
            assert job.wait(DEADLINE) == 0
        finally:
            job.terminate()  # unlike a kill, this lets torchrun stop its ranks


@pytest.mark.parametrize("page", [*filter(snippets, PAGES)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "init_process_group" in script(page):
        run_under_torchrun(page)
    else:
        run(page)


def test_the_tutorial_learns_and_saves_its_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / "tutorial.md"
    promised = int(re.search(r"accuracy above (\d+)%", page.read_text("utf-8"))[1])
    names = run(page)
    assert names["accuracy"] * 100 > promised
    agreement = (names["scores"].argmax(-1) == names["saved"]["predictions"]).float().mean()
    assert agreement > 0.999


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
