PYTHON ?= python3
NEWEST_PYTHON ?= python3.15
BIN := .venv/bin

# pip compiles nothing below, so Python must keep the bytecode of what it imports. Otherwise every
# process that a test starts would parse pandas, SciPy and scikit-learn again, for some seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-lowest test-newest coverage lint docs bench torch

demo: .venv/with-base
	$(BIN)/mercer demo

# ALSO=torch installs PyTorch meanwhile, a few gigabytes, so that the GPU backend is tested too.
test: .venv/with-test
	$(MAKE) -j 3 lint docs $(ALSO)
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: .venv/with-test
	$(BIN)/pytest -q -n 2 -m slow

# The quick tests, with the lines that they miss. The pages are in build/coverage.
coverage: .venv/with-test
	$(BIN)/pytest -q -n 2 -m "not slow" --cov --cov-report term --cov-report html:build/coverage

# The next two targets each run a subset of the tests, in an environment of their own under build/.
# Numba's cache is kept there too, since two versions of Numba would overwrite each other's files.
SUBSET_PACKAGES := hypothesis networkx odfpy polars pytest xlwt
RUN_SUBSET = NUMBA_CACHE_DIR=$(CURDIR)/$(<D)/numba $(<D)/bin/python -m pytest -q -m "not slow" \
	-p no:cacheprovider --basetemp $(<D)/tmp

# The lowest versions that pyproject.toml allows, beside MLflow: the tests closest to those libraries.
test-lowest: build/lowest/installed
	$(RUN_SUBSET) tests/base/test_drop_in.py \
		tests/model_selection/test_scikit_learn_protocols.py \
		tests/io/model_files/test_sklearn_objects.py tests/io/model_files/test_sklearn_versions.py \
		tests/io/readers/test_table.py tests/io/model_files/test_version_2.py \
		"tests/test_manual.py::test_page_code_runs_and_links_resolve[docs/mlflow.md]"

# The newest Python, on which the `test` extra cannot be installed: compiler, files and command line.
test-newest: build/newest/installed
	$(RUN_SUBSET) tests/backends/codegen tests/backends/runtime/test_jit.py \
		tests/base/test_drop_in.py tests/io/readers/test_table.py tests/io/model_files/test_version_2.py \
		"tests/test_manual.py::test_page_code_runs_and_links_resolve[README.md]"

lint: .venv/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The build runs the examples. The site is docs/_build/html/index.html.
docs: .venv/with-test
	$(BIN)/sphinx-build -W --keep-going -q -b html docs docs/_build/html

# These two variables would hold BLAS, and so the peers, to older instructions.
bench: .venv/with-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ARGS)

torch: .venv/with-test
	$(BIN)/python -m pip install --quiet --no-compile torch

build/lowest/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(PYTHON) .ci/lowest_versions.py > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint $(@D)/constraints.txt \
		--editable . "mlflow>=3" $(SUBSET_PACKAGES)
	touch $@

build/newest/installed: pyproject.toml
	$(NEWEST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable . $(SUBSET_PACKAGES)
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".$(if $(filter base,$*),,[$*])"
	touch $@
