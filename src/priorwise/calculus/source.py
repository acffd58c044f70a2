"""A formula's text as a Python syntax tree, with errors that point into the text as typed."""

import ast
import keyword
import re
import unicodedata
from typing import NoReturn

from priorwise.errors import FormulaError

MAX_LENGTH = 20_000
_SHOWN = 36  # characters either side of a caret
_LOGICAL = {"and", "or", "not"}


class Source:
    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise FormulaError(f"A formula is a string, not {type(text).__name__}.")
        if len(text) > MAX_LENGTH:
            raise FormulaError(
                f"The formula has {len(text)} characters, and the limit is {MAX_LENGTH}."
            )
        self.text = re.sub(r"\s", " ", text).strip()
        if not self.text:
            raise FormulaError("The formula is empty. Write one such as mu**2/2.")
        if stray := re.search(r"[^A-Za-z0-9_ .,:+\-*/^()\[\]<>=!&|]", self.text):
            letter = re.fullmatch(r"GREEK SMALL LETTER (\w+)", unicodedata.name(stray[0], ""))
            hint = f" Write it as {letter[1].lower().replace('lamda', 'lambda')}." if letter else ""
            hint = " Write plain text, as in mu**2/2, not LaTeX." if stray[0] in "\\{" else hint
            problem = f"The character {stray[0]!r} has no meaning in a formula."
            self.fail(stray.start(), problem + hint)
        # `^` becomes two characters, so each column of the code remembers where it came from.
        self._origin = [i for i, c in enumerate(self.text) for _ in range(1 + (c == "^"))]
        self._origin.append(len(self.text))

    def tree(self) -> ast.expr:
        code = re.sub(r"[A-Za-z_]\w*", _disguise_keyword, self.text).replace("^", "**")
        try:
            return ast.parse(code, mode="eval").body
        except SyntaxError as error:
            column = min(error.offset - 1, len(code)) if error.offset else len(code)
            problem = error.msg.split(".")[0].split(";")[0]
            hint = " Write products with *, as in 2*mu." if problem.startswith("invalid") else ""
            hint = " Write |x| as abs(x)." if "|" in code else hint
            hint = " Write a choice as where(test, this, that)." if " if " in self.text else hint
            self.fail(self._origin[column], f"The formula cannot be read: {problem}.{hint}")
        except (RecursionError, MemoryError):
            self.fail(0, "The formula has too many terms or is nested too deeply.")

    def typed(self, node: ast.expr) -> str:
        """The node as the user wrote it."""
        return self.text[self._origin[node.col_offset] : self._origin[node.end_col_offset or 0]]

    def fail(self, place: ast.expr | int, message: str) -> NoReturn:
        column = place if isinstance(place, int) else self._origin[place.col_offset]
        start = max(0, column - _SHOWN)
        shown = "".join(c if c.isprintable() else "?" for c in self.text[start : column + _SHOWN])
        raise FormulaError(f"{message}\n    {shown}\n    {' ' * (column - start)}^") from None


def _disguise_keyword(word: re.Match[str]) -> str:
    """`lambda` is an ordinary name here. `typed` recovers it."""
    return "_" * len(word[0]) if keyword.iskeyword(word[0]) and word[0] not in _LOGICAL else word[0]
