PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test test-slow lint format bench bench-scaling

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

# ARGS picks workloads and runtimes: make bench ARGS="loop stream --only agno"
bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

bench-scaling: $(VENV)/.dev
	$(BIN)/python -m benchmarks.scaling

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "crewrt needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[local]"
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[local,minilm,dev]"
	@touch $@ $(VENV)/.demo
