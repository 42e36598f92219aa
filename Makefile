PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SERVICES ?= .services

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test test-slow lint format services bench bench-scaling bench-serving bench-fleet

demo: $(VENV)/.demo
	@$(BIN)/crewrt demo

test: $(VENV)/.dev
	PYTHONWARNDEFAULTENCODING=1 $(BIN)/pytest

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# PostgreSQL with pgvector, and Temporal. Tests start them on loopback, and skip if they are missing.
services:
	test -x $(SERVICES)/bin/temporal || micromamba create -y -q -p $(abspath $(SERVICES)) -c conda-forge postgresql pgvector temporalio-cli

# ARGS picks workloads and runtimes: make bench ARGS="loop stream --only agno"
bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

bench-scaling bench-serving bench-fleet: $(VENV)/.dev
	$(BIN)/python -m benchmarks.$(subst bench-,,$@) $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "crewrt needs Python 3.14 or newer: make PYTHON=python3.14")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[local]"
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[local,dev]"
	@touch $@ $(VENV)/.demo
