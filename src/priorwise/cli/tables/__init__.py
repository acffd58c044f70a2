"""The commands that work on tables: `fit`, `predict`, `evaluate` and `sweep`."""
