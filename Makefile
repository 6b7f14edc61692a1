PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test gpu test-oldest lint install

demo: install
	$(BIN)/icon demo

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

gpu: install
	$(BIN)/python -c "import torch; torch.ones(1, device='cuda')"
	$(BIN)/pytest -m cuda
	$(BIN)/python benchmarks/extraction_speed.py
	$(BIN)/python benchmarks/training_scale.py 50000:100:10:512 500000:1000:10:512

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
