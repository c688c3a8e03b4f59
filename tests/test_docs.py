"""The examples in the manual run as they stand, with their own assertions."""

import re
from pathlib import Path

import jax
import pytest

import gibbs_jax as gj

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def named(pages):
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@pytest.mark.slow
@named([page for page in PAGES if EXAMPLE.search(page.read_text())])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = "\n".join(EXAMPLE.findall(page.read_text()))
    with jax.enable_x64(False):
        exec(compile(script, page.name, "exec"), {"__name__": "example"})


@named(PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_reference_lists_every_public_name_and_the_readme_every_page():
    reference, readme = (ROOT / "docs/reference.md").read_text(), PAGES[0].read_text()
    assert [name for name in gj.__all__ if not re.search(f"`{name}[`(]", reference)] == []
    assert all(getattr(gj, name) for name in gj.__all__)
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
