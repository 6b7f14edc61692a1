PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-oldest lint install

demo: install
	$(BIN)/icon demo

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

test-oldest:
	uv venv --clear --python $(PYTHON) .venv-oldest
	uv pip install --python .venv-oldest --resolution lowest-direct --editable ".[dev]"
	.venv-oldest/bin/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
