PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-large lint test-releases matrix fixtures benchmark

demo: .venv/.ready
	$(BIN)/python examples/demo.py

test: .venv/.ready-for-tests
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-large: .venv/.ready-for-tests
	$(BIN)/python -m pytest -m large

lint: .venv/.ready-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These three need micromamba, which provides the older releases.
test-releases: .venv/.ready-for-tests
	$(BIN)/nox -s release -t ci

matrix: .venv/.ready-for-tests
	$(BIN)/nox -s release --install-only
	$(BIN)/python tools/matrix.py .nox/release-*/bin/python

fixtures: .venv/.ready-for-tests
	$(BIN)/nox -s release -- tools/write_fixtures.py

benchmark: .venv/.ready-for-tests
	$(BIN)/python tools/benchmark.py $(ARGS)

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q torch==2.13.0 numpy
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.ready-for-tests: .venv/.ready tests/requirements.txt tools/requirements.txt
	$(BIN)/python -m pip install -q torch==2.13.0 -r tests/requirements.txt -r tools/requirements.txt
	touch $@
