import doctest
import importlib
import pkgutil
import runpy
from pathlib import Path

from priorwise import calculus
from priorwise.calculus.formula.grammar import SPELLINGS

DOCS = Path(__file__).parents[2] / "docs"


def test_the_gallery_is_current():
    generator = runpy.run_path(str(DOCS / "make_gallery.py"))
    page = generator["PAGE"].read_text(encoding="utf-8")
    assert page == generator["render"](), "run python docs/make_gallery.py"


def test_every_function_is_in_the_manual():
    page = (DOCS / "formulas.md").read_text(encoding="utf-8")
    names = calculus.FUNCTIONS | SPELLINGS
    assert [n for n in names if f"`{n}`" not in page and f"`{n}(" not in page] == []


def test_examples_in_docstrings_hold():
    modules = pkgutil.walk_packages(calculus.__path__, "priorwise.calculus.")
    results = [doctest.testmod(importlib.import_module(module.name)) for module in modules]
    assert sum(result.attempted for result in results) > 5
    assert sum(result.failed for result in results) == 0
