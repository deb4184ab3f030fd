"""Run scikit-learn's own tests, from its installed package, with Mercer's classes swapped in.

    python benchmarks/scikit_learn_tests.py [pytest options]

Only tests that instantiate one of the replaced classes are counted.
"""

import collections
import functools
import importlib
import sys

import pytest

import mercer

REPLACED_CLASSES = {
    "sklearn.svm": ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"],
    "sklearn.kernel_ridge": ["KernelRidge"],
    "sklearn.decomposition": ["KernelPCA"],
    "sklearn.kernel_approximation": ["Nystroem"],
}
TEST_MODULES = [
    "sklearn.svm.tests.test_svm",
    "sklearn.svm.tests.test_sparse",
    "sklearn.tests.test_kernel_ridge",
    "sklearn.decomposition.tests.test_kernel_pca",
    "sklearn.tests.test_kernel_approximation",
]


class OutcomeCounter:
    """A pytest plugin that replaces the classes, and records the tests that use them."""

    def __init__(self):
        self.outcomes = collections.defaultdict(list)
        self.uses_mercer = False
        for module, names in REPLACED_CLASSES.items():
            for name in names:
                cls = getattr(mercer, name)
                cls.__init__ = self._record_use(cls.__init__)
                setattr(importlib.import_module(module), name, cls)

    def _record_use(self, function):
        """Return a wrapper of `function` that marks the running test as one that uses Mercer."""

        @functools.wraps(function)
        def wrapper(*args, **options):
            self.uses_mercer = True
            return function(*args, **options)

        return wrapper

    def pytest_runtest_setup(self, item):
        callspec = getattr(item, "callspec", None)
        values = callspec.params.values() if callspec else ()
        self.uses_mercer = any(getattr(v, "__module__", "").startswith("mercer") for v in values)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and (self.uses_mercer or report.failed) and not report.skipped:
            self.outcomes[report.outcome].append(report.nodeid)


if __name__ == "__main__":
    counter = OutcomeCounter()
    options = ["-q", "-c", "/dev/null", "-p", "no:cacheprovider", "--disable-warnings"]
    pytest.main(
        [*options, "--tb=line", *sys.argv[1:], "--pyargs", *TEST_MODULES], plugins=[counter]
    )
    passed = len(counter.outcomes["passed"])
    total = sum(map(len, counter.outcomes.values()))
    print(f"{passed} of the {total} tests that use Mercer's classes pass: {passed / total:.0%}")
