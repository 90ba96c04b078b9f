PYTHON ?= python3
BIN := .venv/bin
# One more than the cores, as many tests wait for real timers and processes.
WORKERS ?= $(shell $(PYTHON) -c "import os; print(min(os.cpu_count() + 1, 8))")
LOWEST := .venv/lowest
# Between them, these use every dependency and extra.
LOWEST_TESTS := tests/cli/test_serve.py tests/cli/test_demo.py tests/nameserver/test_command.py \
	tests/nameserver/test_operating.py tests/nameserver/test_stores.py \
	tests/networks/test_proxies.py tests/serial/test_devices.py tests/streams/test_contract.py

.PHONY: demo test test-lowest bench verify compose-test lint clean

demo: .venv/installed
	$(BIN)/mobistream demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n $(WORKERS) --ignore tests/verify

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest -q -n 2 $(LOWEST_TESTS)

verify: .venv/installed-dev
	$(BIN)/pytest -q -n 2 tests/verify

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.calls
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.nameserver
	$(BIN)/python -m benchmarks.roster
	$(BIN)/python -m benchmarks.reload
	$(BIN)/python -m benchmarks.gateway speed
	$(BIN)/python -m benchmarks.gateway memory

compose-test:
	.ci/compose-test

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[$*]'
	touch $@

$(LOWEST)/installed: pyproject.toml .ci/lowest-versions
	$(PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) .ci/lowest-versions >$(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install -q -c $(LOWEST)/constraints.txt -e '.[test]'
	touch $@
