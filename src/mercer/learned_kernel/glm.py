"""The kernel under the target's own likelihood: a penalized GLM on Nyström features."""

import numpy as np
from scipy.special import softmax

from mercer.backends.arrays import Array
from mercer.gram.examples import Examples
from mercer.gram.features import StoredFactorGram
from mercer.learned_kernel.likelihoods import Likelihood
from mercer.learned_kernel.nystroem import CenterFeatures
from mercer.learned_kernel.problem import INTERCEPT_VARIANCE
from mercer.learned_kernel.sites import SiteStatistics
from mercer.learned_kernel.terms import GlobalExpansion
from mercer.linalg.cholesky import factorize_with_jitter
from mercer.linalg.products import dot
from mercer.solvers.limits import Limits
from mercer.solvers.newton import compute_working_response
from mercer.solvers.primal.solve import minimize_primal
from mercer.solvers.ridge_path import RidgePath

_PENALTY_FACTORS = 3.0 ** np.arange(-3, 6)
_MEMORY = 2**26  # bytes of work space


def fit_glm(
    features: CenterFeatures,
    likelihood: Likelihood,
    sites: SiteStatistics,
    offsets: Array,
    penalty: float,
    tune_penalty: bool = True,
) -> tuple[GlobalExpansion, Array]:
    """Fit scores = offsets + f, by Newton's method.

    Parameters
    ----------
    features : CenterFeatures
        The kernel values at the Nyström centers, which span f.
    likelihood : Likelihood
    sites : SiteStatistics
        The distinct rows, with their mean targets and weights.
    offsets : ndarray of shape (n, n_outputs)
        They must be 0 for classes.
    penalty : float
        The penalty on the squared norm of f or, if `tune_penalty`, a first guess of it.
    tune_penalty : bool

    Returns
    -------
    function : GlobalExpansion
    predictions : ndarray of shape (n, n_outputs)
        The approximate leave-one-out values of f, from one Newton step.
    """
    gram = features.compute_matrix(features.centers)
    factor = factorize_with_jitter(lambda jitter: gram + jitter * np.diag(gram.diagonal()), 1e-9)
    whitening = factor.compute_inverse_factor().T
    Z = StoredFactorGram(dot(features.compute_matrix(sites.rows), whitening))
    loss = likelihood.loss
    # Under a log link, an offset is a change of the targets' and the weights' units.
    units = np.exp(offsets)
    Y = sites.Y / units
    weights = sites.weights * units[:, 0] ** (2 - likelihood.power)

    def fit_penalty(penalty: float, tol: float, factors: Array) -> tuple[Array, Array, Array]:
        """Fit at `penalty` to `tol`; return the weights, intercept and leave-one-out scores.

        The scores are approximated at `penalty` times each of the `factors`.
        """
        solution = minimize_primal(
            Examples.from_gram(Z, Y, weights), loss, penalty, Limits(tol, _MEMORY, 25)
        )
        scores = solution.compute_scores(Z)
        targets, curvature = compute_working_response(loss, scores, Y, min_curvature=1e-6)
        # Each class of a softmax is left out under its own diagonal entry of the Hessian.
        errors = np.dstack(
            [
                RidgePath(Z, weights * column, True, _MEMORY).compute_residuals(
                    target[:, None], penalty * factors, np.ones(len(Y))
                )
                for column, target in zip(curvature.T, targets.T, strict=True)
            ]
        )
        return solution.weights, solution.intercept, (targets[:, None] - errors).clip(-30, 30)

    if tune_penalty:
        candidates = fit_penalty(penalty, 0.05, _PENALTY_FACTORS)[2].transpose(1, 0, 2)
        losses = [
            likelihood.compute_profile_loss(offsets + F, sites.Y, sites.weights)[0]
            for F in candidates
        ]
        penalty *= float(np.exp(softmax(-np.array(losses)) @ np.log(_PENALTY_FACTORS)))
    W, intercept, predictions = fit_penalty(penalty, 1e-3, np.ones(1))
    coef = whitening @ W
    intercept = intercept + INTERCEPT_VARIANCE * coef.sum(0)
    function = GlobalExpansion(features.formula, features.centers, coef, intercept)
    return function, predictions[:, 0]
