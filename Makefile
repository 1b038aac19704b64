PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test test-oldest test-windows lint reference bench bench-load gpu gpu-wheels

demo: .venv/ready
	$(BIN)/python -m examples.demo demo

test: .venv/ready
	.ci/test .venv

test-oldest:
	.ci/oldest

test-windows: .venv/ready
	.ci/windows

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/ready
	$(BIN)/python tests/support/interface.py

bench: .venv/ready
	$(BIN)/python benchmarks/encode.py
	$(BIN)/python benchmarks/feed.py
	$(BIN)/python benchmarks/plan.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/int8.py
	$(BIN)/python benchmarks/cifar.py
	$(BIN)/python benchmarks/scenes.py
	$(BIN)/python benchmarks/geometry.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/verify.py
	$(BIN)/python benchmarks/kills.py

bench-load: .venv-bench/ready
	.venv-bench/bin/python benchmarks/load.py

gpu:
	PYTHON=$(PYTHON) WHEELS=$(WHEELS) .ci/gpu

gpu-wheels:
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: --python-version 3.12 \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		-c constraints.txt -r benchmarks/gpu/wheels.txt -d wheels

# The quantisers and timm lie apart for the tests that need them, since the model libraries would import them anywhere.
.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e ".[dev]"
	$(INSTALL) --upgrade --no-deps --target .venv/quantisers bitsandbytes torchao
	$(INSTALL) --upgrade --no-deps --target .venv/timm timm
	touch $@

# The peers install apart. litdata asks for torchvision, which it does not need here.
.venv-bench/ready: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/$(INSTALL:.venv/%=%) -e . -r benchmarks/peers.txt
	.venv-bench/$(INSTALL:.venv/%=%) --no-deps litdata==0.2.76
	touch $@
