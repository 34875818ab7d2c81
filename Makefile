PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin
LOWEST = $(VENV)/lowest
PYTEST = $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: wheel signatures demo test test-all test-lowest lint docs bench clean

demo: $(VENV)/.has-test
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(PYTEST) -m "not extended"

test-all: test
	$(PYTEST) -m extended

# A slice that reaches every dependency. For all the tests: make test-lowest LOWEST_TESTS=tests
LOWEST_TESTS ?= tests/compute/test_llvm.py tests/compute/test_threads.py tests/problem/test_sparse_validation.py \
	tests/solvers/test_backend_threads.py tests/distributed/test_dask_parquet.py tests/test_examples.py

test-lowest: $(LOWEST)/.installed
	NUMBA_CACHE_DIR=$(abspath $(LOWEST))/compiled $(LOWEST)/bin/python -m pytest -q $(LOWEST_TESTS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(VENV)/.has-lint
	SVMSOLVE_LEVELS="x86-64-v3 x86-64-v4" $(BIN)/python -m build

# Run this when tests/test_documented_calls.py reports a signature that is not listed.
signatures: $(VENV)/.has-test
	$(BIN)/python tests/documented_calls.py --write

docs: $(VENV)/.has-test
	$(BIN)/python docs/write_api.py

# make bench SVMSOLVE_DATA=directory [BENCH="linear kernel --write"]
bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(BENCH)

clean:
	rm -rf build dist
	find svmsolve tests benchmarks -name __pycache__ -prune -exec rm -rf {} +

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each dependency "name>=version" in pyproject.toml becomes the constraint name==version.
$(LOWEST)/.installed: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv --clear $(LOWEST)
	grep -v setuptools pyproject.toml | grep -oE '"[a-z-]+(\[[a-z,]+\])?>=[0-9.]+' \
		| sed -E 's/"//; s/\[.*\]//; s/>=/==/' >$(LOWEST)/floors.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-compile --constraint $(LOWEST)/floors.txt --editable ".[test]"
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
