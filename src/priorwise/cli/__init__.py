"""The command line. Each command imports what it needs, so that `--help` answers at once.

Start with `app`, which lists the commands. `formulas` has those of the calculus. `table_commands`
has the arguments of those on tables, with their shared `options`, and checks their `destinations`.
Their work is in `scoring` (fit, sweep and evaluate) and `predicting`. `findings` is what scoring
found, as text or JSON, and `page` shows it as HTML.
"""

from priorwise.cli.app import app, main

__all__ = ["app", "main"]
