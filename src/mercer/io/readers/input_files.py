"""Opening an input file, with decompression by its suffix and a limit on the decompressed size."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Buffer, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO

import pyarrow as pa

from mercer.columns.names import normalize_name

#: Values in a batch that is built from Python objects, which bounds the memory of a reader.
VALUES_PER_BATCH = 400_000
# Against decompression bombs, a file may expand to `_BASE_EXPANSION_BYTES` plus
# `_MAX_EXPANSION_RATIO` times its compressed size.
_BASE_EXPANSION_BYTES = 2**25
_MAX_EXPANSION_RATIO = 500
_BUFFER_BYTES = 2**18
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_ARCHIVE_SUFFIXES = (".tar", ".tgz", ".7z", ".rar", ".zip", *_DECOMPRESSORS)
_DOCUMENTATION_SUFFIXES = (".md", ".names", ".pdf", ".doc", ".docx", ".html", ".info")
_DOCUMENTATION_STEMS = ("readme", "license", "index")
_ZIP_ENCRYPTED_FLAG = 1


class ParseError(ValueError):
    """An error in a file's contents. The message names the line; `read_table` adds the path."""


@dataclass(frozen=True)
class ReadOptions:
    """The keyword arguments of `read_batches`, which documents them."""

    separator: str | None = None
    encoding: str = "utf-8-sig"
    header: int | None = None
    sheet: str | None = None
    having: Sequence[str] = ()
    data_start: int | None = None


@dataclass(frozen=True)
class InputFile:
    """An open file, and the options for reading it.

    Attributes
    ----------
    path : Path
    suffix : str
        The suffix of the decompressed contents, such as ".csv" for "a.csv.gz".
    stream : binary file
        The decompressed contents.
    options : ReadOptions
    exit_stack : ExitStack
        Closes `stream` and its wrappers.
    """

    path: Path
    suffix: str
    stream: IO[bytes]
    options: ReadOptions
    exit_stack: ExitStack

    def open_text(self, newline: str | None = None) -> IO[str]:
        """Return the contents as a text stream. `newline` is that of the built-in ``open``."""
        file = io.TextIOWrapper(self.stream, self.options.encoding, newline=newline)
        return self.exit_stack.enter_context(file)

    def open_seekable(self) -> IO[bytes]:
        """Return the contents as a seekable stream, reading them into memory if necessary."""
        return self.stream if self.stream.seekable() else io.BytesIO(self.stream.read())


def check_expansion(path: Path, compressed_bytes: int, decompressed_bytes: int) -> None:
    """Raise ValueError if the file `path` may be a decompression bomb.

    That is, if `decompressed_bytes` exceeds the limit for its `compressed_bytes`.
    """
    if decompressed_bytes > _BASE_EXPANSION_BYTES + _MAX_EXPANSION_RATIO * compressed_bytes:
        raise ValueError(
            f"{path} expands beyond the limit of {_BASE_EXPANSION_BYTES // 2**20} MB plus "
            f"{_MAX_EXPANSION_RATIO} times its size. If you trust it, decompress it first."
        )


def check_zip_expansion(path: Path, archive: zipfile.ZipFile) -> None:
    """Apply `check_expansion` to the sizes that `archive` declares, which bound every read."""
    declared_bytes = sum(entry.file_size for entry in archive.infolist())
    check_expansion(path, path.stat().st_size, declared_bytes)


class _ExpansionLimitedStream(io.RawIOBase):
    """A view of the stream `decompressed` that calls `check_expansion` after each read."""

    def __init__(self, path: Path, compressed: IO[bytes], decompressed: io.BufferedIOBase) -> None:
        self._path = path
        self._compressed = compressed
        self._decompressed = decompressed
        self._total_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        """Decompress into `buffer` and return the byte count. Raise ValueError past the limit."""
        n_bytes = int(self._decompressed.readinto(buffer))
        self._total_bytes += n_bytes
        check_expansion(self._path, self._compressed.tell(), self._total_bytes)
        return n_bytes


@contextmanager
def open_input_file(path: Path, options: ReadOptions) -> Iterator[InputFile]:
    """Open `path`, or the one table in it if it is compressed or is a zip archive."""
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(path.open("rb"))
        inner_name = path.name
        outer_suffix = path.suffix.lower()
        if outer_suffix == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(stream))
            check_zip_expansion(path, archive)
            inner_name = _select_zip_member(path, archive, options.sheet)
            stream = stack.enter_context(archive.open(inner_name))
        elif outer_suffix in _DECOMPRESSORS:
            decompressed = stack.enter_context(_DECOMPRESSORS[outer_suffix](stream))
            inner_name = path.stem
            limited = _ExpansionLimitedStream(path, stream, decompressed)
            stream = io.BufferedReader(limited, _BUFFER_BYTES)
        suffix = PurePath(inner_name).suffix.lower()
        if suffix in _ARCHIVE_SUFFIXES:
            raise ValueError(f"{path} is an unsupported {suffix} archive. Extract it first.")
        yield InputFile(path, suffix, stream, options, stack)


def _select_zip_member(path: Path, archive: zipfile.ZipFile, requested: str | None) -> str:
    """Return the name of the only data file in `archive`, or of the one that is `requested`."""
    files = [PurePath(entry.filename) for entry in archive.infolist() if not entry.is_dir()]
    files = [file for file in files if not any(name.startswith((".", "__")) for name in file.parts)]
    tables = [file for file in files if not _is_documentation(file)] or files
    if len(tables) > 1 and requested is not None:
        matching = [
            file
            for file in tables
            if normalize_name(requested) in map(normalize_name, (file, file.name, file.stem))
        ]
        tables = matching or tables
    if len(tables) != 1:
        names = [file.as_posix() for file in tables[:20]]
        raise ValueError(f"{path} contains the files {names}. Choose one with --sheet NAME.")
    entry = next(entry for entry in archive.infolist() if PurePath(entry.filename) == tables[0])
    if entry.flag_bits & _ZIP_ENCRYPTED_FLAG:
        raise ValueError(f"{path} is password-protected. Extract it first.")
    return entry.filename


def _is_documentation(file: PurePath) -> bool:
    """Test whether the name of an archive's `file` suggests documentation, and not data."""
    return (
        file.suffix.lower() in _DOCUMENTATION_SUFFIXES
        or normalize_name(file.stem) in _DOCUMENTATION_STEMS
    )
