"""Reads and writes CSV, TSV, Parquet and xlsx files, a chunk of rows at a time."""

from priorwise.tabular.tables.files.options import ReadOptions
from priorwise.tabular.tables.files.table import Table

__all__ = ["ReadOptions", "Table"]
