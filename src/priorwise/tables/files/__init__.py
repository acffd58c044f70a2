"""Reads and writes CSV, TSV, Parquet and xlsx files, a chunk of rows at a time."""

from priorwise.tables.files.options import ReadOptions
from priorwise.tables.files.table import Table

__all__ = ["ReadOptions", "Table"]
