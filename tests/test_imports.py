"""Imports point one way, as docs/design.md says. Lazy and typing imports count."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import priorwise

ROOT = Path(priorwise.__file__).parent
# Each may import those before it.
PACKAGES = """
    errors _util migrations calculus formulas quadrature kernels objective data models curvature
    posterior exact plots explanation engine compression results training certification tables
    tabular cli
""".split()  # noqa: SIM905
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imported_modules(path):
    for name in imported_names(path):
        if name.partition(".")[0] == "priorwise":
            yield name if name in MODULES else name.rpartition(".")[0]


GRAPH = {module: set(imported_modules(path)) for module, path in MODULES.items()}


def test_no_file_is_in_an_import_circle():
    assert len([*graphlib.TopologicalSorter(GRAPH).static_order()]) == len(MODULES)


def test_packages_import_only_those_before_them():
    def rank(module):
        return PACKAGES.index(module.split(".")[1]) if "." in module else len(PACKAGES)

    assert not [(a, b) for a, imports in GRAPH.items() for b in imports if rank(b) > rank(a)]


def test_no_module_imports_anothers_private_name():
    names = (name for path in MODULES.values() for name in imported_names(path))
    assert not [n for n in names if n.startswith("priorwise.") and n.split(".")[-1][0] == "_"]


def test_a_default_fit_loads_only_what_it_needs():
    program = """
import sys, torch, priorwise as pw
model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
pw.fit(model, (torch.randn(8, 2), torch.arange(8) % 2), epochs=1).predict(torch.randn(3, 2)).probs
print(*sys.modules)
"""
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    slow = {"scipy", "sklearn", "pandas", "matplotlib", "torch._dynamo", "priorwise.explanation"}
    assert not slow & set(loaded.stdout.split())
