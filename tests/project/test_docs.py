"""The examples in the README and docs/ run and print what they claim, and no link is broken."""

import linecache
import re

import pytest

import refcheck
from refcheck.toolchain import toolkit
from tests.support import ROOT

README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text output\n(.*?)^```)?", re.M | re.S)
CODE_BLOCK = re.compile(r"^```.*?^```", re.M | re.S)


def text_of(path):
    return path.read_text(encoding="utf-8")


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", text_of(page)), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(text_of(page))], ids=lambda p: p.name
)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    examples = EXAMPLE.findall(text_of(page))
    assert sum(bool(claimed) for _, claimed in examples) == text_of(page).count("```text output")
    for source, claimed in examples:
        if "cuda_module" in source and toolkit.nvrtc_version() is None:
            pytest.skip("needs the extra 'cpp'")
        (tmp_path / "example.py").write_text(source)
        linecache.checkcache()
        exec(compile(source, str(tmp_path / "example.py"), "exec"), namespace)
        printed = capsys.readouterr().out
        # The outputs shown are those of the emulator.
        if claimed and ('device="cpu"' in source or not refcheck.has_gpu()):
            assert printed == claimed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    prose = re.sub(r"`[^`]*`", "", CODE_BLOCK.sub("", text_of(page)))
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose)
    assert [link for link in links if not resolves(link, page)] == []


def test_the_link_check_finds_a_missing_page_or_heading():
    assert resolves("docs/validating.md#weak-passes", README)
    assert resolves("#limits", README)
    for link in ("docs/nothing.md", "docs/validating.md#nothing", "#nothing"):
        assert not resolves(link, README)


def test_pages_that_the_source_names_exist():
    sources = [ROOT / "refcheck_pytest.py"]
    for folder in ("refcheck", "refcheck_kernels", "benchmarks", "examples"):
        sources += [p for p in (ROOT / folder).rglob("*") if p.suffix in (".py", ".html", ".ipynb")]
    broken = [
        (source.name, link)
        for source in sources
        for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", text_of(source))
        if not resolves(link, README)
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    links = [f"({page.relative_to(ROOT).as_posix()})" for page in PAGES if page != README]
    assert [link for link in links if link not in text_of(README)] == []
