"""Adding rows to the posterior of a Gaussian process, without refactorizing the old ones."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Samples
from mercer.gaussian_process.posterior import Posterior
from mercer.kernels.samples import concatenate_samples, to_canonical, to_dense
from mercer.linalg.cholesky import Cholesky, estimate_rounding_jitter, factorize_with_jitter
from mercer.linalg.products import dot
from mercer.models.expansion import Expansion, FeatureModel, Model, Terms, build_dense_expansion

_MIN_STRIP_COLUMNS = 512  # of L⁻¹; a narrower last strip is extended, to keep the strips few


class PosteriorUpdate(NamedTuple):
    """A posterior with more rows, and the change in its likelihood.

    Attributes
    ----------
    posterior : Posterior
    quadratic_forms : ndarray of shape (n_targets,)
        The increase in a (y − b)ᵀA⁻¹(y − b), for the amplitude a and the covariance A.
    log_determinant : float
        The increase in log det(A / a).
    """

    posterior: Posterior
    quadratic_forms: Array
    log_determinant: float


def stack_samples(X: Samples, X_new: Samples) -> Samples:
    """Return the rows of `X` followed by those of `X_new`, sparse only if `X` is."""
    return concatenate_samples(X, X_new if sparse.issparse(X) else to_dense(X_new))


def update_exact_posterior(
    posterior: Posterior, X: Samples, Y: Array, shifts: Array
) -> PosteriorUpdate:
    """Add the samples `X` and targets `Y` to an exact `posterior`, in O(n²) for each row.

    `shifts` is the noise of the new rows over the amplitude. L⁻¹ gains a row for each.
    """
    mean = posterior.model
    explained = posterior.explained
    added = posterior.added
    assert isinstance(mean, Expansion)
    assert isinstance(explained, Expansion)
    X = to_canonical(X)
    kernel = mean.kernel
    n_old = mean.centers.shape[0]
    n_new = len(Y)
    V = explained(X)
    schur = kernel.compute_matrix(X, X)
    rounding = estimate_rounding_jitter(schur.diagonal(), n_old + n_new)
    schur -= dot(V, V.T)
    factor = factorize_with_jitter(lambda jitter: schur + np.diag(shifts + jitter), rounding)
    G = factor.compute_inverse_factor()
    # The new rows of L⁻¹ are R = G [−V L⁻¹, I].
    R = np.eye(n_new, n_old + n_new, n_old)
    for centers, outputs, coef in explained.terms:
        R[:, centers] = -dot(coef, V[:, outputs].T).T
    R = dot(G, R)
    new_rows = np.arange(n_old, n_old + n_new)
    strips = [
        Terms(centers, np.r_[outputs, new_rows], np.c_[coef, R[:, centers].T])
        for centers, outputs, coef in explained.terms
    ]
    if len(strips[-1].centers) < _MIN_STRIP_COLUMNS:
        centers, outputs, coef = strips.pop()
        corner = np.pad(R[:, new_rows].T, ((0, 0), (len(outputs) - n_new, 0)))
        strips.append(Terms(np.r_[centers, new_rows], outputs, np.r_[coef, corner]))
    else:
        strips.append(Terms(new_rows, new_rows, R[:, new_rows].T))
    samples = stack_samples(mean.centers, X)
    whitened_errors = G @ (Y - mean(X))
    padding = ((0, n_new), (0, 0))
    coef = np.pad(mean.terms[0].coef, padding) + R.T @ whitened_errors
    quadratic_forms = np.square(whitened_errors).sum(axis=0)
    intercept = mean.intercept
    if added is not None:  # it is (1 − kᵀA⁻¹1) / √(1ᵀA⁻¹1)
        assert isinstance(added, Expansion)
        whitened_ones = G @ added(X) / added.intercept
        precision = added.intercept**-2 + np.vdot(whitened_ones, whitened_ones)
        ones_coef = R.T @ whitened_ones - np.pad(added.terms[0].coef, padding) / added.intercept
        intercept_step = whitened_ones[:, 0] @ whitened_errors / precision
        coef = coef - ones_coef * intercept_step
        intercept = intercept + intercept_step
        added = build_dense_expansion(
            kernel, samples, -ones_coef * precision**-0.5, precision**-0.5
        )
        quadratic_forms -= precision * intercept_step**2
    updated = Posterior(
        build_dense_expansion(kernel, samples, coef, intercept),
        Expansion(kernel, np.zeros(n_old + n_new), samples, strips),
        added,
    )
    return PosteriorUpdate(updated, quadratic_forms, factor.log_determinant)


def update_feature_posterior(
    posterior: Posterior, X: Samples, Y: Array, shifts: Array
) -> PosteriorUpdate:
    """Add the samples `X` and targets `Y` to a `posterior` on features, by a Kalman filter step.

    `shifts` is the noise of the new rows over the amplitude.
    """
    mean = posterior.model
    added = posterior.added
    assert added is not None
    if type(mean.kernel) is not type(added.kernel):
        raise ValueError(
            "partial_fit cannot extend a Gaussian process with approximation="
            "RandomFourierFeatures(), whose variance and mean use different features. Use Nystroem "
            "or Vecchia."
        )
    noise_std = np.sqrt(shifts)[:, None]
    Z = added(X) / noise_std
    errors = (Y - mean(X)) / noise_std
    factor = Cholesky(dot(Z.T, Z) + np.eye(Z.shape[1]))
    G = factor.compute_inverse_factor()
    step = G @ (Z.T @ errors)
    covariance_root = dot(_stack_weights(added), G.T)
    log_determinant = factor.log_determinant + float(np.log(shifts).sum())
    if added.intercept.any():  # the likelihood is conditional on the intercept
        intercept_variance = np.square(covariance_root[-1]).sum()
        log_determinant += math.log(intercept_variance / np.square(added.intercept).sum())
    updated = Posterior(
        _replace_weights(mean, _stack_weights(mean) + covariance_root @ step),
        posterior.explained,
        _replace_weights(mean, covariance_root),
    )
    quadratic_forms = np.square(errors).sum(axis=0) - np.square(step).sum(axis=0)
    return PosteriorUpdate(updated, quadratic_forms, log_determinant)


def _stack_weights(model: Model) -> Array:
    """Return the weights or coefficients of `model`, with its intercept as a last row."""
    assert isinstance(model, FeatureModel | Expansion)
    weights = model.weights if isinstance(model, FeatureModel) else model.terms[0].coef
    return np.vstack([weights, model.intercept])


def _replace_weights(model: Model, W: Array) -> Model:
    """Return a model on the basis of `model`, whose `_stack_weights` are `W`."""
    if isinstance(model, FeatureModel):
        return dataclasses.replace(model, weights=W[:-1], intercept=W[-1])
    assert isinstance(model, Expansion)
    return build_dense_expansion(model.kernel, model.centers, W[:-1], W[-1])
