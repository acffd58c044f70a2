"""A Parquet file as named columns, which keep their types."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from priorwise.errors import FileError


class Parquet:
    """Its chunks are indexed by row, from 1."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.notes: list[str] = []
        with self._opened() as file:
            self.rows = file.metadata.num_rows
            # pandas saves its own row labels under such names.
            self.names = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]

    def chunks(self, size: int) -> Iterator[pd.DataFrame]:
        first = 1
        with self._opened() as file:
            for batch in file.iter_batches(size, columns=self.names):
                chunk = batch.to_pandas(types_mapper=_dtype, ignore_metadata=True)
                yield chunk.set_axis(pd.RangeIndex(first, first + len(chunk)))
                first += len(chunk)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(self._path, buffer_size=2**16, pre_buffer=False) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            raise FileError(
                f"{self._path} is empty, damaged or not a Parquet file ({error}). Save it again."
            ) from None


def _dtype(kind: pa.DataType) -> pd.api.extensions.ExtensionDtype | None:
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return pd.StringDtype("pyarrow")
    return None if pa.types.is_dictionary(kind) else pd.ArrowDtype(kind)
