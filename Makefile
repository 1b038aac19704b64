PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test lint bench gpu

demo: .venv/ready
	$(BIN)/python examples/demo.py demo

test: .venv/ready
	$(BIN)/python -m pytest -q

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready
	$(BIN)/python benchmarks/encode.py
	$(BIN)/python benchmarks/plan.py

gpu: .venv/ready
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/python -m pytest -q -m cuda
	$(BIN)/python benchmarks/encode.py --device cuda

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e ".[dev]"
	touch $@
