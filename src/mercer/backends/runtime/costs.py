"""The costs and size thresholds by which a fit chooses its route, and the log of its choices.

Costs are nominal nanoseconds on one core. They are counted and not timed, so that a fit takes the
same route each time, and only their ratios matter.
"""

import logging

#: Call with a message and its arguments. ``logging.getLogger("mercer")`` shows it at DEBUG.
log_route = logging.getLogger("mercer.route").debug

# Costs of elementary operations, in nanoseconds.

#: One multiplication in BLAS.
MULTIPLY_COST = 1 / 50
#: The interpreter's overhead in one iteration over a Gram matrix.
PYTHON_PASS_COST = 3e5
#: Each additional right-hand side of a product with a Gram matrix, per entry.
EXTRA_VECTOR_COST = 0.03
#: Reading a float64 entry from memory.
STORED_ENTRY_COST = 0.5

# The cost of a kernel value, in nanoseconds, above which storing it beats recomputing it.

#: Rows, for the dual solver.
ROW_CACHE_MIN_COST = 1.0
#: Tiles, for many products with the full matrix.
TILE_CACHE_MIN_COST = 1.5
#: One matrix, for all the folds of a search.
SHARED_MATRIX_MIN_COST = 1.0
#: The diagonal block of each class, for all the pairs of classes.
CLASS_BLOCKS_MIN_COST = 2.0
#: The columns of cached rows, which by symmetry are entries of the new rows.
SYMMETRIC_CACHE_MIN_COST = 3.0
#: The lower triangle of a symmetric block, whose transpose is copied to the upper one.
MIRROR_MIN_COST = 2.0

# The expected numbers of iterations.

#: Newton steps of the dual solver.
NEWTON_STEPS = 40
#: Passes of conjugate gradients with a typical penalty.
CG_PASSES = 20
#: Passes with the very small penalty of a Newton step.
CG_PASSES_IN_NEWTON = 60
#: Passes on a badly conditioned system.
CG_PASSES_WORST_CASE = 100

# Sizes at which another route becomes the faster one.

#: Features from which squared distances are expanded into dot products.
EXPANSION_MIN_FEATURES = 128
#: The same threshold for samples that mostly equal the medians, as one-hot columns do.
SPARSE_EXPANSION_MIN_FEATURES = 40
#: The fraction of values that may differ from the medians in such samples.
SPARSE_EXPANSION_MAX_DENSITY = 0.25
#: Dual variables up to which one compiled call solves a problem on its full matrix.
SMALL_DUAL_MAX_VARIABLES = 600
#: Dual variables up to which one compiled call solves it, computing kernel rows on demand.
COMPILED_DUAL_MAX_VARIABLES = 3000
#: Features up to which that call computes kernel rows on demand.
COMPILED_DUAL_MAX_FEATURES = 64
#: Variables per problem up to which several dual problems are faster on one shared matrix.
SHARED_DUAL_MAX_VARIABLES = 120
#: Rows up to which problems of any size share a matrix.
SHARED_DUAL_MAX_ROWS = 300
#: Rows below which float32 saves less than its float64 check costs.
FLOAT32_MIN_ROWS = 300
#: Nanoseconds for the normal equations, above which float32 and more iterations are faster.
FLOAT32_MIN_NORMAL_EQUATIONS_COST = 1e9
#: Rows and centers above which predictions use float32.
FLOAT32_PREDICTION_MIN_ROWS = 200
#: Nanoseconds that their kernel values must also exceed.
FLOAT32_PREDICTION_MIN_COST = 2e6
#: Rows, in addition to the size of the Krylov basis, up to which LAPACK decomposes all of K.
DENSE_EIGEN_MAX_ROWS = 150
#: Bytes of low-rank features above which they are about as fast to recompute as to store.
MAX_STORED_FEATURE_BYTES = 2**28
#: The fraction of nonzero values from which sparse samples are converted to dense.
DENSIFY_MIN_DENSITY = 0.08
#: Features up to which sparse samples are always converted.
DENSIFY_MAX_FEATURES = 128
#: Monomials above which a polynomial kernel's tiles are cheaper than its explicit features.
MAX_MONOMIALS = 300
#: Features above which a k-d tree prunes too little.
KD_TREE_MAX_FEATURES = 10
#: Centers above which an unpivoted Cholesky is tried first, because LAPACK pivots on one core.
PIVOTED_MAX_CENTERS = 1000
#: Penalties from which the fits of a search share one eigendecomposition.
RIDGE_PATH_MIN_FITS = 10
#: Rows up to which they do.
RIDGE_PATH_MAX_ROWS = 2000
#: Features above which a search checks whether kernel values cost enough to share a matrix.
SHARED_MATRIX_MIN_FEATURES = 150
