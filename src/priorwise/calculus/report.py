"""A result as text, as LaTeX and as plain data."""

import abc
import dataclasses
import textwrap
from typing import Any

import sympy

from priorwise.calculus.divergence import Divergence
from priorwise.calculus.families import Family
from priorwise.calculus.printer import to_latex, to_text
from priorwise.calculus.symbols import without_constant

# A label and what stands beside it. A row whose value is None is left out.
Row = tuple[str, str | sympy.Basic | Divergence | tuple[sympy.Basic, ...] | None]
_WIDTH = 100


class Report(abc.ABC):
    """A result that is shown as labelled rows."""

    @abc.abstractmethod
    def rows(self) -> list[Row]: ...

    def to_text(self) -> str:
        """The account that `print` gives."""
        rows = [(label, value) for label, value in self.rows() if value is not None]
        margin = max(len(label) for label, _ in rows) + 2
        lines = []
        for label, value in rows:
            # Only prose is wrapped, so that a formula can be copied whole.
            wrapped = textwrap.wrap(value, _WIDTH - margin) if isinstance(value, str) else None
            lines.append(label.ljust(margin) + f"\n{' ' * margin}".join(wrapped or [_text(value)]))
        return "\n".join(lines)

    def to_latex(self) -> str:
        """The same account, for a paper or a notebook."""
        rows = [f"{_words(name)} & {_latex(v)}" for name, v in self.rows() if v is not None]
        return "\\begin{array}{ll}\n" + " \\\\\n".join(rows) + "\n\\end{array}"

    def to_dict(self) -> dict[str, Any]:
        """The fields, fit for JSON. Formulas are text that `parse` reads."""
        return plain(vars(self))

    def _repr_latex_(self) -> str:
        return f"$${self.to_latex()}$$"

    def __repr__(self) -> str:
        return self.to_text()


def up_to_a_constant(divergence: Divergence) -> Divergence:
    return dataclasses.replace(divergence, closed=without_constant(divergence.closed))


def plain(value: Any) -> Any:
    """Strings, numbers, lists and dicts."""
    if isinstance(value, sympy.Basic):
        return to_text(value)
    if isinstance(value, Divergence):
        return {"closed": to_text(value.closed), "remainder": to_text(value.remainder)}
    if isinstance(value, Family):
        return value.name
    if isinstance(value, dict):
        return {name: plain(entry) for name, entry in value.items()}
    return [plain(entry) for entry in value] if isinstance(value, tuple) else value


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(to_text, value))
    return to_text(_rounded(value)) if isinstance(value, sympy.Basic) else str(value)


def _rounded(expression: sympy.Basic) -> sympy.Basic:
    """Floats come from quadrature, so their last digits mean nothing."""
    floats = expression.atoms(sympy.Float)
    return expression.xreplace({f: sympy.Float(f"{f:.8g}", 20) for f in floats})


def _latex(value: Any) -> str:
    if isinstance(value, tuple):
        return r",\; ".join(map(to_latex, value))
    if isinstance(value, Divergence):
        rest = rf" + \mathbb{{E}}_q\left[{to_latex(value.remainder)}\right]"
        return to_latex(value.closed) + (rest if value.remainder != 0 else "")
    return _words(value) if isinstance(value, str) else to_latex(_rounded(value))


def _words(text: str) -> str:
    return r"\text{" + text.replace("_", r"}\_\text{") + "}"
