PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo bench test lint install

demo: install
	$(BIN)/python examples/train_digits.py

bench: install
	$(BIN)/python -m benchmarks

test: install
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed

.venv/.installed: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@
