"""The manual's examples run, its links lead somewhere, and it builds as a complete site."""

import csv
import doctest
import importlib.util
import inspect
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from markdown_it import MarkdownIt

import priorwise

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# The constant behind each figure in limits.md, by how its row starts.
LIMITS = {
    "Length": "calculus.formula.grammar:MAX_LENGTH",
    "Nesting": "calculus.formula.grammar:MAX_DEPTH",
    "Exponent": "calculus.formula.grammar:MAX_EXPONENT",
    "Size of a number": "calculus.formula.grammar:MAX_DIGITS",
    "Index": "calculus.formula.grammar:MAX_INDEX",
    "A number given": "calculus.formula.grammar:_LARGEST_GAMMA",
    "Order of": "calculus.formula.grammar:_LARGEST_EXPANDED",
    "Time to read": "calculus.formula.grammar:MAX_SECONDS",
    "`dimension`": "calculus.formula.blocks:MAX_DIMENSION",
    "Time to derive": "calculus.custom_families:_SECONDS",
    "Time for a verdict on a formula": "calculus:TIME_LIMIT",
    "Time for a verdict on a function": "explanation.entry:_AUDIT_TIME_LIMIT",
    "A multivariate normal": "explanation.setting:_MOST_COUPLED",
    "Weights under one": "objective.families:FullCovariance.max_weights",
    "Components": "objective.priors.from_torch:_MOST_COMPONENTS",
    "Members": "training.sweep:_MOST_MEMBERS",
    "Weights in": "posterior.moments:_MOST_WEIGHTS",
    "Bits": "compression.quantization:_MOST_BITS",
    "Classes": "tables.cells:MOST_CLASSES",
    "Levels": "tables.schema:MOST_LEVELS",
    "Columns": "tables.reading:MOST_COLUMNS",
    "Cells": "tables.reading:MOST_CELLS",
    "A CSV line": "tables.grid:_LONGEST_LINE",
    "A workbook to write": "tables.writing:MOST_SHEET_ROWS",
    "Factors": "cli.scoring:_MOST_FACTORS",
}


@every_page
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(block, page.name, "exec"), names)


def test_docstring_examples_give_what_they_show():
    modules = pkgutil.walk_packages(priorwise.__path__, "priorwise.")
    names = [module.name for module in modules if not module.name.endswith("__main__")]
    if not importlib.util.find_spec("botorch"):  # an extra, which that module imports at once
        names.remove("priorwise.posterior.botorch")
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 10
    assert not any(result.failed for result in results)


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    found = tokens(page)
    headings = [found[i + 1].content for i, t in enumerate(found) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_a_pages_links_resolve_on_github(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    links = [token.attrs.get("href") or token.attrs.get("src") for token in inline]
    for link in filter(None, links):
        if not link.startswith(("http:", "https:")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_every_page_is_in_the_navigation_once():
    def pages(entry):
        if isinstance(entry, str):
            return [entry]
        entries = entry.values() if isinstance(entry, dict) else entry
        return [page for each in entries for page in pages(each)]

    navigation = yaml.safe_load((ROOT / "mkdocs.yml").read_text(encoding="utf-8"))["nav"]
    assert sorted(pages(navigation)) == sorted(page.name for page in DOCS.glob("*.md"))


def public_objects(module):
    """Each public class and function by its dotted name, with those of public submodules."""
    found = {}
    own = [name for name in vars(module) if name[0].isupper() and name != "Any"]
    for name in getattr(module, "__all__", own):
        value = getattr(module, name)
        if inspect.ismodule(value):
            inner = public_objects(value).items()
            found |= {f"{name}.{key}": each for key, each in inner}
        elif inspect.isclass(value) or inspect.isroutine(value):
            found[name] = value
    return found


def test_the_site_builds_and_its_reference_holds_every_public_name(tmp_path):
    # Zensical writes only beside its configuration, so it builds a copy.
    for folder in ("docs", "src"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copy(ROOT / "mkdocs.yml", tmp_path)
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    built = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout + built.stderr
    reference = (tmp_path / "build/site/docs/reference.html").read_text(encoding="utf-8")
    assert not re.search("<(strong|blockquote)>", reference)  # a ** or >>> read as Markdown
    shown = set(re.findall(r'<h\d id="priorwise\.([\w.]+)"', reference))

    public = public_objects(priorwise)
    for name in ("calculus", "plots", "tabular"):
        inner = public_objects(importlib.import_module(f"priorwise.{name}"))
        public |= {f"{name}.{key}": value for key, value in inner.items()}
    documented = [value for name, value in public.items() if name in shown]  # under any name
    assert len(public) > 80
    assert [name for name, value in public.items() if value not in documented] == []


def test_the_stated_limits_are_the_codes():
    text = (DOCS / "limits.md").read_text(encoding="utf-8")
    limits = {row: pkgutil.resolve_name(f"priorwise.{name}") for row, name in LIMITS.items()}
    for row, limit in (limits | {"A CSV cell": csv.field_size_limit()}).items():
        (stated,) = re.findall(rf"\| {row}[^|\n]*\| (\d[\d,]*(?:\.\d)?)", text)
        assert float(stated.replace(",", "")) == limit, row
