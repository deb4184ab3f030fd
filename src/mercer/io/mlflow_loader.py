"""The ``loader_module`` with which MLflow reads a Mercer model file. See docs/mlflow.md."""

from dataclasses import dataclass

from sklearn.base import BaseEstimator

from mercer.backends.arrays import Input
from mercer.io.model_files.archive import load


@dataclass(frozen=True)
class _PyfuncAdapter:
    """The methods that ``mlflow.pyfunc.PyFuncModel`` calls."""

    model: BaseEstimator

    def predict(self, X: Input) -> object:
        return self.model.predict(X)

    def get_raw_model(self) -> BaseEstimator:
        return self.model


def _load_pyfunc(path: str) -> _PyfuncAdapter:
    """Load the model at MLflow's ``data_path``. MLflow calls this function by its name."""
    return _PyfuncAdapter(load(path))
