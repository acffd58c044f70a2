"""Formulas as SymPy expressions: how they are read, written, evaluated and taken apart.

Start with `symbols.py`, which names the variables. `parser.py` reads text within the `grammar.py`,
and `printer.py` writes it back. `evaluation.py` gives numerical values, `algebra.py` and
`blocks.py` split a formula into terms and into groups of weights, and `deadline.py` bounds the time
that SymPy may take.
"""
