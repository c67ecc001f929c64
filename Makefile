PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SIDE_BY_SIDE := --numprocesses=3 --dist=loadfile --no-loadscope-reorder

# A run never overwrites another, so a second quick start gets a folder of its own.
QUICKSTART_DIR := runs/quickstart$(if $(wildcard runs/quickstart),-$(shell date +%Y%m%d-%H%M%S))

.PHONY: quickstart setup test lint test-fast test-gpu bench bench-gpu

quickstart: $(VENV)/.runtime
	$(BIN)/python -m apps.grpo.main --config=quickstart output_dir=$(QUICKSTART_DIR)

setup: $(VENV)/.dev

# Much of a test with actors is waiting, so files run side by side, one more than CI has cores.
test: lint
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) --durations=30

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-fast: setup
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) -m "not actors"

# vLLM pins its own torch and transformers, so it gets an environment without the constraints.
test-gpu:
	$(PYTHON) -m venv $(VENV)-gpu
	$(VENV)-gpu/bin/pip install -e ".[dev,vllm]"
	$(VENV)-gpu/bin/python -m pytest -m "gpu or vllm"

bench: setup
	$(BIN)/pip install -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks.grpo_step

bench-gpu:
	$(PYTHON) -m venv $(VENV)-gpu
	$(VENV)-gpu/bin/pip install -e ".[bench-gpu]"
	$(VENV)-gpu/bin/python -m benchmarks.grpo_step

$(VENV)/.runtime: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Forge needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

# TorchStore pins an older torch and Monarch than it needs, so it goes in without its dependencies. So does TRL, of
# which the tests read only the chat templates.
$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	$(BIN)/pip install -c constraints.txt --no-deps torchstore pygtrie trl
	touch $@
