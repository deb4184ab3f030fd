"""The trend: whether the kernel terms fit the linear term's residuals, and how they extrapolate."""

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.runtime.costs import log_route
from mercer.kernels.table.encoding import Encoding
from mercer.kernels.table.knots import measure_tail_length
from mercer.learned_kernel.kernel_terms import Scores
from mercer.learned_kernel.likelihoods import Likelihood
from mercer.learned_kernel.linear import LinearFit
from mercer.learned_kernel.sites import SiteStatistics

#: The number of features of the linear term from which the centers cannot span it.
MIN_WIDE_FEATURES = 200
_MIN_LINEAR_R2 = 0.9  # from which the linear term needs more digits than a kernel gives it


def choose_trend(
    linear: LinearFit, sites: SiteStatistics, likelihood: Likelihood, is_exact: bool
) -> Scores:
    """Return the `linear` fit if the kernel should fit its residuals, and otherwise zero scores.

    The kernel has a dot product of its own, which suffices unless the linear fit needs more
    precision or more features than a kernel can give it. `is_exact` says that the kernel is solved
    on all the `sites` (distinct rows), and so spans all their sparse features.
    """
    zeros = np.zeros(sites.Y.shape)
    scores = linear.predictions
    if likelihood.n_classes:
        errors = [sites.weights @ (sites.Y - F) ** 2 for F in (scores, sites.Y.mean(0))]
    else:
        errors = [sites.weights @ likelihood.compute_deviances(F, sites.Y) for F in (scores, zeros)]
    is_dominant = np.sum(errors[0]) < (1 - _MIN_LINEAR_R2) * np.sum(errors[1])
    n_bag_terms = sum(bag.shape[1] for bag in sites.rows.bags)
    n_features = sites.rows.positions.shape[1] + n_bag_terms * (not is_exact)
    if is_dominant or n_features > MIN_WIDE_FEATURES:
        log_route("Learned kernel: the kernel fits the linear term's residuals")
        return Scores(linear.terms, scores)
    return Scores([], zeros)


def compute_tail_damping(encoding: Encoding, likelihood: Likelihood) -> Array:
    """Return, from 0 to 1 for each number, how much its effect is damped beyond the training range.

    Under a log link the tails of correlated numbers multiply, so a row that is large in all of them
    would get a multiple of any training target. Only numbers with long tails are damped, so growth
    over time continues.
    """
    lengths = np.array([measure_tail_length(number.knots) for number in encoding.numbers])
    return lengths if likelihood.power else np.zeros(len(lengths))
