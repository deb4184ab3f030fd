"""Model files: a zip archive of a JSON manifest and raw arrays. See docs/model-files.md."""

import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
import sklearn
from sklearn.base import BaseEstimator

from mercer.backends.runtime.memory import get_free_memory
from mercer.io.files import write_atomically
from mercer.io.model_files.codec import ModelEncoder, UnknownNameError, decode_value
from mercer.io.model_files.migrations import get_current_version, migrate_manifest
from mercer.io.model_files.sklearn_objects import UntrustedTypeError
from mercer.io.model_files.sklearn_versions import IncompatibleVersionError
from mercer.version import __version__

_FORMAT_NAME = "mercer model"
_N_DETECTION_BYTES = 200  # at the start of a file, which identify LIBSVM's format
# Upper bounds on the bytes of memory that parsing takes for each byte of text.
_LIBSVM_MEMORY_RATIO = 16
_JSON_MEMORY_RATIO = 10
#: What reading and decoding a corrupt archive can raise.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


class _RejectedFileError(ValueError):
    """An intact file cannot be loaded. The message is a predicate, which follows the path."""


def save(model: object, path: str | os.PathLike[str]) -> None:
    """Write an estimator or a kernel to one file. On failure, an existing file is unchanged.

    Parameters
    ----------
    model : estimator, Kernel or Pipeline
        Any of Mercer's, fitted or not, with any of scikit-learn's estimators, splitters and
        scorers around it or inside it.
    path : path

    Raises
    ------
    ValueError
        If the model contains code, such as a callable or your own kernel class.
    """
    encoder = ModelEncoder()
    try:
        encoded = encoder.encode_value(model)
    except RecursionError:
        raise ValueError(f"Cannot save this {type(model).__name__}: it contains itself.") from None
    manifest = {
        "format": _FORMAT_NAME,
        "version": get_current_version(),
        "written by": __version__,
        "model": encoded,
    }
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        entry = zipfile.ZipInfo("manifest.json")
        archive.writestr(entry, json.dumps(manifest, allow_nan=False), zipfile.ZIP_DEFLATED)
        for index, array in enumerate(encoder.arrays):
            with archive.open(zipfile.ZipInfo(f"arrays/{index}"), "w", force_zip64=True) as file:
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def load(path: str | os.PathLike[str], *, max_bytes: int = 2**34) -> Any:
    """Read a model that `save` wrote, or a LIBSVM model file. No code in the file is run.

    Parameters
    ----------
    path : path
    max_bytes : int, default=16 GB
        A file that declares more data than this, or than the free memory, is rejected.

    Returns
    -------
    model : estimator, Kernel or Pipeline

    Raises
    ------
    ValueError
        If the file is damaged, in another format or too large, or if it needs a newer Mercer or
        another version of scikit-learn, which the message names.
    """
    max_bytes = min(max_bytes, get_free_memory())
    with open(path, "rb") as file:
        head = file.peek(_N_DETECTION_BYTES)[:_N_DETECTION_BYTES]
        is_zip = head.startswith(b"PK")
        if not is_zip and (b"svm_type" in head or Path(path).suffix == ".model"):
            return _read_libsvm_model(path, file, max_bytes)
        try:
            with zipfile.ZipFile(file) as archive:
                return _read_archive(archive, max_bytes)
        except _RejectedFileError as error:
            raise ValueError(f"{path} {error}") from None
        except _CORRUPTION_ERRORS as error:
            cause = f"{type(error).__name__}: {error!s:.100}"
            raise ValueError(f"{path} is damaged, or is not a Mercer model ({cause}).") from None


def _read_libsvm_model(
    path: str | os.PathLike[str], file: IO[bytes], max_bytes: int
) -> BaseEstimator:
    """Read the LIBSVM model in `file`, which is open on `path`, within `max_bytes` of memory."""
    from mercer.io.libsvm.model_reader import read_model

    if _LIBSVM_MEMORY_RATIO * os.fstat(file.fileno()).st_size > max_bytes:
        raise ValueError(f"{path} needs more than the limit of {max_bytes:,} bytes; see max_bytes.")
    try:
        return read_model(file)
    except ValueError as error:
        raise ValueError(f"{path} is damaged, or is not a LIBSVM model: {error}.") from None


def _read_archive(archive: zipfile.ZipFile, max_bytes: int) -> object:
    """Migrate and decode the model in `archive`, within `max_bytes` of memory."""
    remaining_bytes = max_bytes

    def read_entry(name: str, memory_ratio: int = 1) -> bytes:
        """Read the entry `name`, and charge `memory_ratio` times its size to the memory limit."""
        nonlocal remaining_bytes
        n_bytes = archive.getinfo(name).file_size
        remaining_bytes -= memory_ratio * n_bytes
        if remaining_bytes < 0:
            raise _RejectedFileError(
                f"declares more than the limit of {max_bytes:,} bytes; see max_bytes."
            )
        with archive.open(name) as entry:
            return entry.read(n_bytes + 1)  # reaching the end verifies the checksum

    manifest = json.loads(read_entry("manifest.json", _JSON_MEMORY_RATIO))
    _check_format(manifest["format"], manifest.get("version"))
    migrate_manifest(manifest)
    try:
        return decode_value(manifest["model"], lambda index: read_entry(f"arrays/{index}"))
    except UntrustedTypeError as name:
        raise _RejectedFileError(
            f"names {name!s:.100}, which could run code, and so is not loaded."
        ) from None
    except IncompatibleVersionError as error:
        raise _RejectedFileError(
            f"contains an estimator that the installed scikit-learn, {sklearn.__version__}, cannot "
            f"run ({error.reason:.200}). Install scikit-learn=={error.required_version:.30}, or "
            "fit the model again."
        ) from None
    except UnknownNameError as name:
        raise _RejectedFileError(
            f"names {name}, which Mercer {__version__} does not have. It was written by version "
            f"{manifest.get('written by', 'unknown')!s:.30}; if that is newer, upgrade Mercer."
        ) from None


def _check_format(format_name: object, version: object) -> None:
    """Raise ValueError unless a manifest's `format_name` and `version` can be read."""
    if format_name != _FORMAT_NAME:
        raise _RejectedFileError("is not a Mercer model.")
    if type(version) is not int or version < 1:
        raise ValueError(f"{version!r} is not a format version")
    if version > get_current_version():
        raise _RejectedFileError(
            f"has format version {version!r:.20}, which is newer than this Mercer's, "
            f"{get_current_version()}. Upgrade Mercer."
        )
