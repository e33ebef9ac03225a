PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu

demo: .venv/.demo
	$(BIN)/shardify demo

test: .venv/.dev
	$(BIN)/pytest -q -n 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks.loading

# Installs nothing, so that it runs on a node with no network. A failed test costs no figures.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu:
	$(GPU_PYTHON) -c "import torch; torch.zeros(1, device='cuda')"
	$(GPU_PYTHON) -m pytest -q -m cuda tests/loading/test_device.py; status=$$?; \
	$(GPU_PYTHON) -m benchmarks.gpu && exit $$status

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@ .venv/.demo
