"""Reading Parquet files, and directories of them as Dask, Spark and PyArrow write a table."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from mercer.io.readers.input_files import VALUES_PER_BATCH, ParseError

SUFFIXES = (".parquet", ".parq", ".pq")
_MAGIC_BYTES = b"PAR1"
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_parquet(file: Path) -> bool:
    """Test the suffix, or else the magic bytes: Hive's files have no suffix, and others ".gzip"."""
    if not file.is_file():
        return False
    if file.suffix.lower() in SUFFIXES:
        return True
    with file.open("rb") as stream:
        if stream.read(len(_MAGIC_BYTES)) != _MAGIC_BYTES:
            return False
        stream.seek(-len(_MAGIC_BYTES), os.SEEK_END)
        return stream.read() == _MAGIC_BYTES


def list_parquet_files(directory: Path) -> list[Path]:
    """List the Parquet files under `directory` in natural order. All must have the same columns."""
    files = [
        file
        for file in directory.rglob("*")
        if not any(name[0] in "._" for name in file.relative_to(directory).parts)
        and is_parquet(file)
    ]
    if not files:
        raise ValueError(f"The directory {directory} contains no Parquet files.")
    files.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))
    column_sets = [
        {*_get_column_names(_read_schema(file)), *_parse_partition_columns(directory, file)}
        for file in files
    ]
    for file, columns in zip(files, column_sets, strict=True):
        if difference := columns ^ column_sets[0]:
            raise ValueError(f"{files[0]} and {file} differ in the columns {sorted(difference)}.")
    return files


def _read_schema(file: Path) -> pa.Schema:
    try:
        return parquet.read_schema(file)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{file} cannot be read: {error}") from None


def _get_column_names(schema: pa.Schema) -> list[str]:
    """Return the column names in `schema`, except that of a data frame's unnamed index."""
    names = [name for name in schema.names if not re.match("__index_level_|__null_dask", name)]
    if len(set(names)) < len(names):
        raise ParseError(f"The schema names the column {max(names, key=names.count)!r} twice.")
    return names


def _parse_partition_columns(directory: Path, file: Path) -> dict[str, str]:
    """Return the Hive partition values in the path from `directory` to `file`.

    ``year=2024/part.parquet`` gives ``{"year": "2024"}``.
    """
    subdirectories = file.relative_to(directory).parts[:-1]
    pairs = (name.split("=", 1) for name in subdirectories if "=" in name)
    return {unquote(name): "" if value == _HIVE_NULL else unquote(value) for name, value in pairs}


def _convert_to_frame(table: pa.Table) -> pd.DataFrame:
    """Convert `table` to pandas. Integer columns with nulls stay integers, not floats."""
    frame = table.replace_schema_metadata().to_pandas()
    for field in table.schema:
        if pa.types.is_integer(field.type) and table[field.name].null_count:
            dtype = pd.UInt64Dtype() if field.type == pa.uint64() else pd.Int64Dtype()
            frame[field.name] = table[field.name].to_pandas(types_mapper={field.type: dtype}.get)
    return frame


def read_parquet(file: Path | IO[bytes]) -> Iterator[pd.DataFrame]:
    """Yield batches from a Parquet file. The index numbers the rows from 1."""
    with parquet.ParquetFile(file) as reader:
        names = _get_column_names(reader.schema_arrow)
        if not names:
            return
        first_row = 1
        for record_batch in reader.iter_batches(1 + VALUES_PER_BATCH // len(names), columns=names):
            batch = _convert_to_frame(pa.table(record_batch))
            batch.index += first_row
            first_row += len(batch)
            yield batch


def read_directory(directory: Path) -> Iterator[pd.DataFrame]:
    """Yield batches from all the Parquet files under `directory`, with its partition columns."""
    first_row = 1
    for file in list_parquet_files(directory):
        for batch in read_parquet(file):
            batch.index = pd.RangeIndex(first_row, first_row + len(batch))
            first_row += len(batch)
            yield batch.assign(**_parse_partition_columns(directory, file))


def read_partition(directory: Path, file: Path, max_batches: int | None = None) -> pd.DataFrame:
    """Read one Parquet `file` of `directory`, or only its first `max_batches` batches."""
    schema = _read_schema(file)
    empty = _convert_to_frame(schema.empty_table().select(_get_column_names(schema)))
    batches = list(itertools.islice(read_parquet(file), max_batches)) or [empty]
    return pd.concat(batches).assign(**_parse_partition_columns(directory, file))


def count_declared_values(path: Path) -> int:
    """Return rows × columns according to the metadata of a file, or of a directory's files."""
    files = list_parquet_files(path) if path.is_dir() else [path]
    return sum(
        metadata.num_rows * metadata.num_columns for metadata in map(parquet.read_metadata, files)
    )
