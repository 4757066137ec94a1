PYTHON ?= python3
BIN := .venv/bin
# The tested versions are in tests/constraints.txt; the published ranges are in pyproject.toml.
INSTALL := $(BIN)/pip install --quiet --constraint tests/constraints.txt

.PHONY: demo test lint llama benchmarks practice

demo: .venv/installed
	$(BIN)/voirdire console

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# mypy and import-linter cannot follow the package mapping, so they read the source through links.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/types/voirdire
	for part in engine sessions tui; do ln -sfn ../../../$$part build/types/voirdire/$$part; done
	$(BIN)/mypy build/types/voirdire
	PYTHONPATH=build/types $(BIN)/lint-imports --cache-dir build/imports

llama: .venv/installed
	tests/llama/serve.sh build/llama $(BIN)/pytest tests/engine/models/dialects/test_contract.py tests/llama -m llama -rP

benchmarks: .venv/installed
	$(INSTALL) --editable '.[benchmarks]'
	@echo "Ready. docs/benchmarks.md gives each benchmark's command."

practice: .venv/installed
	$(BIN)/python tests/benchmarks/remake_practice.py
	UPDATE_SNAPSHOTS=1 $(BIN)/pytest --quiet tests/tui/console/test_snapshots.py

.venv/installed: pyproject.toml tests/constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@
