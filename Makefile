PYTHON ?= python3
BIN := .venv/bin
# FFCV is built from source, against these libraries. Without them everything else is installed.
FFCV := $(shell pkg-config --exists opencv4 libturbojpeg 2>/dev/null && echo ,ffcv)
STAMP := .venv/.installed$(if $(FFCV),-ffcv)
# The tests run side by side, so each gets one thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n logical --maxprocesses 4 --dist loadfile

.PHONY: setup quickstart test test-quick lint gpu-check

setup: $(STAMP)
$(STAMP): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[deepspeed,onnx,quickstart,shards,wandb,dev$(FFCV)]"
	@$(if $(FFCV),,echo "FFCV was left out, as its system libraries are missing. See docs/loading.md.")
	@touch $@

quickstart: $(STAMP)
	$(BIN)/dcnn fit quickstart
	$(BIN)/dcnn evaluate runs/quickstart-seed0

test: lint
	$(PYTEST)

test-quick: $(STAMP)
	$(PYTEST) -m "not slow"

lint: $(STAMP)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/shellcheck .ci/run slurm/*.sh tests/slurm/local-slurm

# With no .venv, as in a GPU container, it takes the Python on the PATH.
gpu-check:
	PYTHONPATH=toolkit $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(if $(IMAGES),--images "$(IMAGES)")
