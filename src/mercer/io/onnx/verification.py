"""Verifying a graph against the model that it was built from, by running both on the same rows."""

import unicodedata
import warnings

import numpy as np
import onnxruntime
import pandas as pd
from sklearn.base import BaseEstimator

from mercer.backends.arrays import Array, Index
from mercer.io.export_support import UnsupportedModelError
from mercer.io.onnx.heads import METHOD_OF_OUTPUT, GraphOutputs
from mercer.io.onnx.inputs import GraphInputs
from mercer.io.onnx.samples import (
    N_TEST_ROWS,
    convert_to_number,
    create_samples,
    get_column_names,
)
from mercer.io.onnx.tensors import SymbolicShape
from mercer.kernels.samples import to_dense
from mercer.tables import TableModel

_TOLERANCE = 1e-6  # relative to the largest output of the row, or of the typical rows
_MIN_MAGNITUDE = 1e-9  # to which an error is relative, if all outputs are smaller
_MAX_MISSING_ROWS = 48  # numeric columns that are tested with a NaN
_UNSEEN_LEVEL = "an unseen level"
#: A translation table from ASCII to characters that NFKC normalizes back to it.
_FULLWIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)} | {0x20: 0xA0}
_RESPELLINGS = (
    str.upper,
    lambda text: f" {unicodedata.normalize('NFD', text)}\t",
    lambda text: text.translate(_FULLWIDTH),
)

#: The values of each output, by name.
type OutputValues = dict[str, Array]


class GraphVerifier:
    """Compares a model with its serialized graph, which it runs in ONNX Runtime.

    Parameters
    ----------
    model : estimator
    inputs, outputs
        Those with which the graph was built.
    serialized : bytes
        The ONNX file.

    Attributes
    ----------
    output_shapes : dict
        The shape of each of the model's outputs, with "n" for the number of rows.
    """

    def __init__(
        self, model: BaseEstimator, inputs: GraphInputs, outputs: GraphOutputs, serialized: bytes
    ) -> None:
        self._model = model
        self._output_names = list(outputs)
        self._is_matrix = inputs.is_matrix
        self._column_names = get_column_names(model)
        self._samples = np.asarray(create_samples(model))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # fatal errors only
        try:
            self._session = onnxruntime.InferenceSession(
                serialized, options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # its errors have no base class of their own
            raise self._create_error(f"ONNX Runtime reports {error!s:.300}") from None
        self._samples, self._typical_outputs = self._select_accepted_rows(
            self._samples, self._samples[:0]
        )
        if not len(self._samples):
            raise self._create_error("it rejects all the rows on which its graph would be verified")
        self.output_shapes: dict[str, SymbolicShape] = {
            name: ["n", *value.shape[1:]] for name, value in self._typical_outputs.items()
        }

    def measure_error(self) -> float:
        """Return the graph's largest relative error on rows like the training data."""
        return self._measure_error(
            self._samples, self._typical_outputs, "rows like its training data"
        )

    def check_typical_rows(self) -> None:
        """Raise UnsupportedModelError if graph and model differ on rows like the training data."""
        self._check_error(self.measure_error(), "rows like its training data")

    def check_unusual_rows(self) -> None:
        """Raise UnsupportedModelError if the graph and the model differ on unusual input.

        That is distant rows, missing values, unseen or respelled levels, and an empty batch.
        """
        is_text = _find_columns(self._samples, str)
        is_number = _find_columns(self._samples, float) & ~is_text
        with np.errstate(invalid="raise"):  # which drops the rows outside a formula's domain
            distant = _create_distant_rows(self._samples, is_number)
            self._check_rows(distant, "rows beyond the range of its training data")
        self._check_rows(_create_missing_rows(self._samples, is_text, is_number), "missing values")
        if is_text.any():
            unseen = _replace_one_value(self._samples, np.flatnonzero(is_text), _UNSEEN_LEVEL)
            self._check_rows(unseen, "unseen levels")
            if isinstance(self._model, TableModel) or hasattr(self._model, "learned_"):
                self._check_rows(_respell_levels(self._samples), "other spellings of its levels")
        for name, value in self._run_graph(self._samples[:0], "an empty batch").items():
            if len(value):
                raise self._create_error(f"its graph's {name!r} has rows for an empty batch")

    def _create_error(self, cause: str) -> UnsupportedModelError:
        """Return the exception that names the model's class and the `cause`."""
        return UnsupportedModelError(f"this {type(self._model).__name__}: {cause}")

    def _check_error(self, error: float, description: str) -> None:
        """Raise UnsupportedModelError if the relative `error` exceeds `_TOLERANCE`.

        `description` names the rows in the message.
        """
        if not error <= _TOLERANCE:
            raise self._create_error(
                f"its graph's outputs differ from its own by {error:.2g} on {description}"
            )

    def _check_rows(self, rows: Array, description: str) -> None:
        """Compare the graph with the model on those of `rows` that the model accepts.

        Raise UnsupportedModelError, naming the rows by `description`, if they differ.
        """
        accepted, expected = self._select_accepted_rows(rows, self._samples[:N_TEST_ROWS])
        if len(accepted):
            self._check_error(self._measure_error(accepted, expected, description), description)

    def _select_accepted_rows(self, rows: Array, context: Array) -> tuple[Array, OutputValues]:
        """Return the rows for which the model raises no error, and its outputs for those.

        They are passed after the `context` rows, as a model may refuse a column that is all empty.
        """
        try:
            results = self._run_model(np.vstack([context, rows]))
        except ValueError, TypeError, FloatingPointError:
            if len(rows) < 2:
                return rows[:0], {}
        else:
            return rows, {name: value[len(context) :] for name, value in results.items()}
        halves = [self._select_accepted_rows(half, context) for half in np.array_split(rows, 2)]
        accepted = [results for half, results in halves if len(half)]
        names = accepted[0] if accepted else ()
        joined = {name: np.concatenate([results[name] for results in accepted]) for name in names}
        return np.vstack([half for half, _ in halves]), joined

    def _run_model(self, rows: Array) -> OutputValues:
        """Return the model's outputs for `rows`, passed as a data frame if it needs one."""
        X = rows
        if self._column_names is not None or rows.dtype == object:
            X = pd.DataFrame(rows, columns=self._column_names, dtype=rows.dtype)
            for index in np.flatnonzero(~_find_columns(self._samples, str)):
                X.isetitem(index, X.iloc[:, index].infer_objects())
        names = self._output_names
        with warnings.catch_warnings(action="ignore"):  # of rows that are unlike the real ones
            if not isinstance(self._model, TableModel):
                return {
                    name: to_dense(getattr(self._model, METHOD_OF_OUTPUT[name])(X))
                    for name in names
                }
            table = self._model.predict(X, probabilities="probabilities" in names)
        results = {"label" if "label" in names else "prediction": table["prediction"].to_numpy()}
        if "probabilities" in names:
            results["probabilities"] = table.iloc[:, 1:].to_numpy()
        return results

    def _run_graph(self, rows: Array, description: str) -> OutputValues:
        """Return the graph's outputs for `rows`. `description` names them in an error message."""
        labels = self._column_names or [str(index) for index in range(rows.shape[1])]
        feed = {}
        try:
            for graph_input in self._session.get_inputs():
                name = graph_input.name
                values = rows if self._is_matrix else rows[:, labels.index(name)]
                if graph_input.type == "tensor(string)":
                    array = np.where(pd.isna(values), "", values)
                elif values.dtype == object and values.ndim == 1:
                    array = np.array(list(map(convert_to_number, values)), np.float64)
                else:
                    array = values.astype(np.float64)
                feed[name] = array.reshape(len(rows), graph_input.shape[1])
            return dict(zip(self._output_names, self._session.run(None, feed), strict=True))
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise self._create_error(f"its graph fails on {description}: {error!s:.300}") from None

    def _measure_error(self, rows: Array, expected: OutputValues, description: str) -> float:
        """Return the graph's largest relative error on `rows`, against the `expected` outputs.

        A wrong label counts as an error of 1, unless the row is tied within the tolerance.
        """
        actual = self._run_graph(rows, description)
        errors = [0.0]
        is_tied = np.zeros(len(rows), bool)
        for name in expected.keys() - {"label"}:
            if actual[name].size != expected[name].size:
                return np.inf
            values = expected[name].reshape(len(rows), -1).astype(np.float64)
            scale = np.maximum(
                _compute_magnitudes(values), _compute_magnitudes(self._typical_outputs[name]).max()
            )
            graph_values = actual[name].reshape(values.shape)
            is_equal = np.isclose(graph_values, values, 0, 0, equal_nan=True)
            with np.errstate(invalid="ignore"):  # infinity minus infinity
                differences = np.where(is_equal, 0, np.abs(graph_values - values))
                errors.append(np.max(differences / scale[:, None]))
                is_tied |= _compute_margins(name, values) <= 2 * _TOLERANCE * scale
        if "label" in expected:
            labels = expected["label"]
            is_wrong = actual["label"].ravel().astype(labels.dtype) != labels
            errors.append(float((is_wrong & ~is_tied).any()))
        return float(np.max(errors))


def _create_distant_rows(samples: Array, is_number: Array) -> Array:
    """Return rows whose `is_number` columns lie up to 100 times their range from `samples`."""
    rows = samples[:N_TEST_ROWS]
    numbers = np.nan_to_num(rows[:, is_number].astype(np.float64))
    offsets = numbers - np.median(numbers, axis=0)
    ranges = np.ptp(numbers, axis=0)
    ranges[ranges == 0] = 1
    shifts = [3 * offsets, -100 * offsets, 20 * ranges, -20 * ranges]
    distant = np.vstack([rows] * len(shifts))
    distant[:, is_number] = np.vstack([numbers + shift for shift in shifts])
    return distant


def _create_missing_rows(samples: Array, is_text: Array, is_number: Array) -> Array:
    """Return rows of `samples` that each have NaN in one `is_text` or `is_number` column.

    A text column is skipped if its samples already include "" or a missing value.
    """
    columns = [j for j in np.flatnonzero(is_text) if all(map(_is_nonempty_string, samples[:, j]))]
    columns += np.flatnonzero(is_number)[:: 1 + is_number.sum() // _MAX_MISSING_ROWS].tolist()
    return _replace_one_value(samples, np.array(columns, np.intp), np.nan)


def _replace_one_value(samples: Array, columns: Index, value: object) -> Array:
    """Return a row for each index in `columns`, which has `value` in that column."""
    indices = np.arange(len(columns))
    rows = samples[indices % len(samples)]
    rows[indices, columns] = value
    return rows


def _respell_levels(samples: Array) -> Array:
    """Return `samples` with each string in an equivalent letter case, padding or Unicode form."""
    respelled = samples.copy()
    for (i, j), value in np.ndenumerate(samples):
        if isinstance(value, str):
            respelled[i, j] = _RESPELLINGS[(i + j) % len(_RESPELLINGS)](value)
    return respelled


def _is_nonempty_string(value: object) -> bool:
    return isinstance(value, str) and value != ""


def _find_columns(samples: Array, value_type: type) -> Array:
    """Return a mask of the columns of `samples` that contain a `value_type`."""
    if samples.dtype != object:
        return np.full(samples.shape[1], value_type is float)
    return np.array([any(isinstance(x, value_type) for x in column) for column in samples.T])


def _compute_magnitudes(values: Array) -> Array:
    """Return the largest finite magnitude in each row, and at least `_MIN_MAGNITUDE`."""
    magnitudes = np.abs(values.reshape(len(values), -1))
    return np.asarray(
        np.max(magnitudes, axis=1, initial=_MIN_MAGNITUDE, where=np.isfinite(magnitudes))
    )


def _compute_margins(name: str, values: Array) -> Array:
    """Return the smallest change in each row of the output `name` that could change its label."""
    if name == "probabilities":
        ordered = np.sort(values, axis=1)[:, -2:]
    else:  # a label may depend on the order or on the signs of scores and distances
        ordered = np.sort(np.c_[values, np.zeros(len(values))], axis=1)
    return np.asarray(np.diff(ordered, axis=1).min(axis=1, initial=np.inf))
