"""The least-squares support vector machines."""

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from sklearn.base import MultiOutputMixin

from mercer.backends.arrays import Array, Input, Samples
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.duplicates.groups import find_duplicates
from mercer.base.estimator import Classifier, Regressor
from mercer.base.labels import encode_classes
from mercer.base.parameters import (
    Capabilities,
    ClassWeight,
    NumericArray,
    Positive,
    declare_parameters,
)
from mercer.linear_model.least_squares import LeastSquares, RidgeLeaveOneOut, check_positive_values
from mercer.linear_model.streaming import fit_batch, requires_approximation, reset_stream


@declare_parameters
class LeastSquaresMachine(LeastSquares):
    """Least squares with an intercept and α = 1 / C, at the best of one or several values of C."""

    C: Positive | NumericArray = 1.0

    stored_state = {"_stream": "stream"}

    def _get_dask_restriction(self) -> str | None:
        """Return the name of the setting that rules out a fit on Dask, or None if none does."""
        return super()._get_dask_restriction() or ("Leave-one-out" if np.size(self.C) > 1 else None)

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Solve the ridge regression on `data`, choosing among several `C` by leave-one-out."""
        space = self._build_space(data, context, centered=True)
        candidates = check_positive_values(self.C, "C")
        self.C_ = float(candidates[0])
        if len(candidates) > 1:
            duplicates = find_duplicates(data.X, data.y, data.w, space.gram)
            leave_one_out = RidgeLeaveOneOut(space.examples, duplicates, True, context.memory)
            errors = leave_one_out.compute_errors(1 / candidates)[1]
            del leave_one_out  # its eigenvectors take n² numbers
            self.C_ = float(candidates[errors.mean(axis=1).argmin()])
        self._solve_least_squares(data, space, 1 / self.C_, True, context)
        reset_stream(self, data, space, context)

    def _get_penalties(self, n_targets: int) -> tuple[Array, bool]:
        """Set `C_`. Return α = 1 / C for each of `n_targets` targets, and True (an intercept)."""
        candidates = check_positive_values(self.C, "C")
        if len(candidates) > 1:
            raise ValueError(
                "partial_fit cannot choose among several values of C, which needs all the rows; "
                f"got C={self.C!r}."
            )
        self.C_ = float(candidates[0])
        return np.full(n_targets, 1 / self.C_), True


@declare_parameters
class LSSVR(MultiOutputMixin, Regressor, LeastSquaresMachine, stored_as="LSSVR"):
    """min ½‖f‖² + (C/2) Σᵢ wᵢ (yᵢ − f(xᵢ) − b)²: least-squares support vector regression.

    Parameters
    ----------
    C : float or array-like, default=1.0
        The weight of the errors. Of several, ``C_`` is the best by exact leave-one-out.
    tol : float, default=1e-7
        A bound on the relative error of β.
    max_iter : int, optional
        A limit on the iterations of conjugate gradients.
    approximation : Nystroem, RandomFourierFeatures or IncompleteCholesky, optional
        A low-rank stand-in for the kernel. By default nothing is approximated. An approximate model
        keeps no training rows but its centers, and no coefficient for each row.
    kernel : Kernel, str or callable, default="rbf"
        A kernel from `mercer.kernels`; one of scikit-learn's names; "precomputed"; or a function
        ``f(X, Y)`` that returns a matrix.
    gamma : float, array of shape (n_features,), "scale" or "auto", default="scale"
        For a kernel given by name. For "rbf", "scale" is 1 / Σⱼ var(Xⱼ); "auto" is 1 / n_features.
    degree : float, default=3
        The degree of "poly".
    coef0 : float, default=1
        The constant in "poly" and "sigmoid".
    cache_size : float or "auto", default="auto"
        Megabytes that a fit may hold in kernel values; "auto" is a quarter of the free memory.
    device : str, default="cpu"
        "cuda" or "cuda:N" runs vector kernels on a GPU, through PyTorch. Where that GPU is missing,
        a fitted model predicts on the processor.
    verbose : bool, default=False
        Whether to show a progress bar.
    random_state : int, RandomState or None, default=None
        A seed, used only where the answer is random.

    Attributes
    ----------
    dual_coef_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        β in f = Σᵢ βᵢ k(xᵢ, ·).
    intercept_ : float or ndarray of shape (n_outputs,)
        b.
    X_fit_ : array or sparse matrix
        The training samples.
    kernel_ : Kernel
        The kernel, with its scale filled in.
    optimality_gap_ : float
        The relative residual of the linear system, in float64.
    n_iter_ : int
        The iterations taken; 1 for a direct solve.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import LSSVR
    >>> x = np.linspace(0, 6, 60)[:, None]
    >>> LSSVR(C=100).fit(x, 5 + np.sin(x[:, 0])).predict([[1.5], [4.7]]).round(1)
    array([6., 4.])
    """

    capabilities = Capabilities("numbers", on_dask=True, penalty="C", command_name="lssvr")

    @requires_approximation
    def partial_fit(self, X: Input, y: Input, sample_weight: Input | None = None) -> Self:
        """Update the fit with the batch `X`, `y`, in constant memory. It needs ``approximation``.

        The first rows set the features and the kernel's scale. Those are replaced if the first
        1,000 distinct samples show that they do not represent the data. The model is that of one
        fit of all the rows on its features.
        """
        return fit_batch(self, X, y, sample_weight)


@declare_parameters
class LSSVC(Classifier, LeastSquaresMachine, stored_as="LSSVC"):
    """min ½‖f‖² + (C/2) Σᵢ wᵢ (1 − yᵢ (f(xᵢ) + b))²: the least-squares support vector machine.

    With more than two classes, each is fitted against the rest, all in one solve.

    Parameters
    ----------
    C : float or array-like, default=1.0
        The weight of the errors. Of several, ``C_`` is the best by exact leave-one-out.
    class_weight : dict or "balanced", optional
        A factor on the weights of each class's rows.
    tol : float, default=1e-7
        A bound on the relative error of β.
    max_iter : int, optional
        A limit on the iterations of conjugate gradients.
    approximation : Nystroem, RandomFourierFeatures or IncompleteCholesky, optional
        A low-rank stand-in for the kernel. By default nothing is approximated. An approximate model
        keeps no training rows but its centers, and no coefficient for each row.
    kernel : Kernel, str or callable, default="rbf"
        A kernel from `mercer.kernels`; one of scikit-learn's names; "precomputed"; or a function
        ``f(X, Y)`` that returns a matrix.
    gamma : float, array of shape (n_features,), "scale" or "auto", default="scale"
        For a kernel given by name. For "rbf", "scale" is 1 / Σⱼ var(Xⱼ); "auto" is 1 / n_features.
    degree : float, default=3
        The degree of "poly".
    coef0 : float, default=1
        The constant in "poly" and "sigmoid".
    cache_size : float or "auto", default="auto"
        Megabytes that a fit may hold in kernel values; "auto" is a quarter of the free memory.
    device : str, default="cpu"
        "cuda" or "cuda:N" runs vector kernels on a GPU, through PyTorch. Where that GPU is missing,
        a fitted model predicts on the processor.
    verbose : bool, default=False
        Whether to show a progress bar.
    random_state : int, RandomState or None, default=None
        A seed, used only where the answer is random.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    dual_coef_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        β in f = Σᵢ βᵢ k(xᵢ, ·).
    intercept_ : float or ndarray of shape (n_outputs,)
        b.
    X_fit_ : array or sparse matrix
        The training samples.
    kernel_ : Kernel
        The kernel, with its scale filled in.
    optimality_gap_ : float
        The relative residual of the linear system, in float64.
    n_iter_ : int
        The iterations taken; 1 for a direct solve.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from mercer import LSSVC
    >>> X, y = make_moons(100, noise=0.1, random_state=0)
    >>> model = LSSVC(C=[0.01, 100]).fit(X, y)
    >>> model.C_
    100.0
    >>> model.predict([[0.0, 1.0], [1.0, -0.5]])
    array([0, 1])
    """

    _: KW_ONLY
    class_weight: ClassWeight = None

    capabilities = Capabilities("classes", on_dask=True, penalty="C", command_name="lssvc")

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Encode the classes of `data` as ±1, one-vs-rest, and fit them by least squares."""
        n_classes = len(self.classes_)
        signed = data.map(lambda partition: (_encode_signs(partition.y, n_classes), partition.w))
        super()._fit(signed, context)

    @requires_approximation
    def partial_fit(
        self, X: Input, y: Input, classes: Input | None = None, sample_weight: Input | None = None
    ) -> Self:
        """Update the fit with the batch `X`, `y`, in constant memory. It needs ``approximation``.

        The first rows set the features and the kernel's scale. Those are replaced if the first
        1,000 distinct samples show that they do not represent the data. The model is that of one
        fit of all the rows on its features.

        `classes` lists the labels of all batches. By default they are those of the first.
        """
        return fit_batch(
            self, X, y, sample_weight, lambda model: LSSVC._set_classes(model, y, classes)
        )

    def _set_classes(self, y: Input, classes: Input | None) -> None:
        """Set `classes_` and `class_weight_` from `classes`, or else from the first batch's `y`."""
        is_started = "classes_" in vars(self)
        if isinstance(self.class_weight, str):
            raise ValueError(
                "partial_fit does not support class_weight='balanced', which needs all the rows. "
                "Pass a dict."
            )
        source: Samples = classes if classes is not None else self.classes_ if is_started else y
        labels = np.ravel(source)
        if classes is None and len(set(labels.tolist())) < 2:
            raise ValueError("The first batch has only 1 class. Pass all the labels as classes=.")
        new_classes, class_weight, _ = encode_classes(Dataset(labels, labels), self.class_weight)
        if is_started and not np.array_equal(new_classes, self.classes_):
            raise ValueError(
                f"classes is {new_classes}, but the stream began with {self.classes_}."
            )
        self.classes_ = new_classes
        self.class_weight_ = class_weight

    def _encode_batch_targets(self, y: Array, w: Array) -> tuple[Array, Array]:
        """Return a batch's labels `y` as ±1, and its weights `w` times the class weights.

        Raise ValueError for a label of positive weight that is not in `classes_`.
        """
        class_indices = {label: index for index, label in enumerate(self.classes_.tolist())}
        class_weight = self.class_weight if isinstance(self.class_weight, dict) else {}
        zero_weight_labels = {label for label, weight in class_weight.items() if not weight}
        if new_labels := set(y[w > 0].tolist()) - set(class_indices) - zero_weight_labels:
            raise ValueError(
                f"y has the new classes {sorted(new_labels)}, but the stream began with "
                f"{list(class_indices)}. Pass all the labels to the first call, as classes=."
            )
        labels, label_indices = np.unique(y, return_inverse=True)
        # A label that is no class has the index −1, which selects the weight 0.
        codes = np.array([class_indices.get(label, -1) for label in labels.tolist()])[label_indices]
        return _encode_signs(codes, len(class_indices)), w * np.r_[self.class_weight_, 0][codes]


def _encode_signs(y: Array, n_classes: int) -> Array:
    """Encode the class indices `y` as ±1: a column for each class, or a vector for two classes."""
    return np.where(y == 1 if n_classes == 2 else y[:, None] == np.arange(n_classes), 1.0, -1.0)
