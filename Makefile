PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-large test-s3 kills lint test-releases matrix fixtures benchmark

demo: .venv/.ready
	$(BIN)/python examples/demo.py

test: .venv/.ready-for-tests
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-large: .venv/.ready-for-tests
	$(BIN)/python -m pytest -m large

benchmark: .venv/.ready-for-tests
	$(BIN)/python tools/benchmark.py $(ARGS)

lint: .venv/.ready-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The rest needs micromamba, which provides an S3 server and the older releases.
WITH_S3 := $(BIN)/python tools/with_s3.py .venv/s3/bin/weed

test-s3: .venv/.ready-for-tests .venv/s3/bin/weed
	$(WITH_S3) $(BIN)/python -m pytest tests/saving/test_urls.py tests/resume/test_preemptible.py

kills: .venv/.ready-for-tests .venv/s3/bin/weed
	for kind in stock-torch.save torch.save stock-dcp.save dcp.save async_save; do \
		echo $$kind; $(BIN)/python tests/kill_saves.py $$kind 100 $$(mktemp -d) || exit 1; done
	echo dcp.save to S3; $(WITH_S3) $(BIN)/python tests/kill_saves.py dcp.save 100 $$(mktemp -d) s3://kills/x

test-releases: .venv/.ready-for-tests
	$(BIN)/nox -s release -t ci

matrix: .venv/.ready-for-tests
	$(BIN)/nox -s release --install-only
	$(BIN)/python tools/matrix.py .nox/release-*/bin/python

fixtures: .venv/.ready-for-tests
	$(BIN)/nox -s release -- tools/write_fixtures.py

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q torch==2.13.0 numpy
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.ready-for-tests: .venv/.ready tests/requirements.txt tools/requirements.txt
	$(BIN)/python -m pip install -q torch==2.13.0 -r tests/requirements.txt -r tools/requirements.txt
	touch $@

.venv/s3/bin/weed: | .venv/.ready
	micromamba create -qy -p $(CURDIR)/.venv/s3 -c conda-forge seaweedfs
