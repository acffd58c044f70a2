"""Imports point one way, as docs/design.md says."""

import ast
import subprocess
import sys
from pathlib import Path

import priorwise

ROOT = Path(priorwise.__file__).parent
# Each may import those before it.
ORDER = "errors atomic garbage calculus objective explanation network posterior training"
PACKAGES = [*ORDER.split(), "compression", "tabular", "plots", "cli", "__init__"]
# For methods such as `plot` and `prune`, which load their package when they are called.
ON_CALL = {"plots", "compression"}


def imports():
    for path in ROOT.rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("priorwise"):
                for alias in node.names:
                    names = f"{node.module}.{alias.name}".split(".")[1:]
                    yield path.relative_to(ROOT), names, node in tree.body


def test_imports_point_one_way():
    backwards = [
        (str(path), names[0])
        for path, names, at_top in imports()
        if names[0] in PACKAGES
        and PACKAGES.index(names[0]) > PACKAGES.index(path.parts[0].removesuffix(".py"))
        and (at_top or names[0] not in ON_CALL)
    ]
    assert not backwards


def test_no_module_imports_anothers_private_name():
    assert not [(str(path), names) for path, names, _ in imports() if names[-1].startswith("_")]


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
