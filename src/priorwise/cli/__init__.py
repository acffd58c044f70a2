"""The command line. Each command imports what it needs, so that `--help` answers at once."""

from priorwise.cli.app import app, main

__all__ = ["app", "main"]
