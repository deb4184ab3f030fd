"""Exporting models to other libraries' formats: ONNX and LIBSVM."""

import os
from pathlib import Path

from mercer.io.files import write_atomically


def export(model: object, path: str | os.PathLike[str]) -> None:
    """Write a fitted model for use without Mercer. On failure, an existing file is unchanged.

    Parameters
    ----------
    model : estimator, Pipeline or TableModel
        A fitted model whose kernel takes vectors.
    path : path
        The suffix selects the format: ".onnx", which needs the extra ``onnx``, or ".model" for
        LIBSVM.

    Raises
    ------
    ValueError
        If the format cannot represent the model. The message names the unsupported component.

    Examples
    --------
    >>> import tempfile
    >>> import mercer
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     mercer.export(mercer.SVC().fit([[0.0], [1.0]], [3, 7]), f"{directory}/svc.model")
    ...     mercer.load(f"{directory}/svc.model").predict([[0.9]])
    array([7])
    """
    suffix = Path(path).suffix.lower()
    if suffix == ".model":
        from mercer.io.libsvm.model_writer import write_model
    elif suffix == ".onnx":
        try:
            from mercer.io.onnx.writer import write_model
        except ModuleNotFoundError as error:
            raise ValueError(
                f"ONNX export requires {error.name}. Install Mercer with the extra 'onnx'."
            ) from None
    else:
        raise ValueError(
            f"path must end in .onnx or, for LIBSVM, in .model; got {Path(path).name!r}. For "
            "Mercer's own format, use mercer.save."
        )
    with write_atomically(path) as temporary_path:
        write_model(model, temporary_path)


def register_with_skl2onnx() -> None:
    """Let ``skl2onnx.to_onnx`` convert pipelines that contain Mercer's estimators.

    They compute in float64, and their outputs have the precision of their input. A classifier
    outputs its label, and a matrix of probabilities or, if it has none, of scores.
    """
    from mercer.io.onnx import skl2onnx_bridge, writer

    skl2onnx_bridge.register_converters(writer.build_outputs)
