PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SIDE_BY_SIDE := --numprocesses=3 --dist=loadfile --no-loadscope-reorder
TEST_VLLM := $(VENV)/vllm/bin/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder --durations=5 -m vllm

# A run never overwrites another, so a second quick start gets a folder of its own.
QUICKSTART_DIR := runs/quickstart$(if $(wildcard runs/quickstart),-$(shell date +%Y%m%d-%H%M%S))

.PHONY: quickstart setup test test-vllm lint test-fast test-gpu bench bench-gpu

quickstart: $(VENV)/.runtime
	$(BIN)/python -m apps.grpo.main --config=quickstart output_dir=$(QUICKSTART_DIR)

setup: $(VENV)/.dev

# Much of a test with actors is waiting, so files run side by side, one more than CI has cores.
test: lint $(VENV)/.verifiers test-vllm
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) --durations=30 -m "not verifiers and not vllm"
	$(VENV)/verifiers/bin/python -m pytest tests/environments/test_verifiers.py

# The first call on a machine builds vLLM for the CPU. An engine that pytest's own process starts leaves files in /dev/shm
# until pytest ends, so the whole runs, which must leave none, go afterwards.
test-vllm: setup
	$(BIN)/python .ci/cpu_vllm.py $(VENV)/vllm
	$(VENV)/vllm/bin/python -c "import vllm"
	$(TEST_VLLM) --ignore=tests/rollouts --ignore=tests/run
	$(TEST_VLLM) tests/rollouts tests/run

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
	$(VENV)-gpu/bin/python -m pytest -m "vllm or (gpu and not large)"

bench: setup
	$(BIN)/pip install -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks.grpo_step

# verl needs an older omegaconf than Forge does, so its packages go in a folder that only its own rows see.
bench-gpu:
	$(PYTHON) -m venv $(VENV)-gpu
	$(VENV)-gpu/bin/pip install -e ".[bench-gpu]"
	$(VENV)-gpu/bin/pip install --no-deps --upgrade --target $(VENV)-gpu/verl -r benchmarks/verl-requirements.txt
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

# verifiers needs an older openai than pydantic-ai does, so it gets an environment that is layered over the other.
$(VENV)/.verifiers: $(VENV)/.dev
	$(BIN)/python -m venv --clear --without-pip $(VENV)/verifiers
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(VENV)/verifiers/lib/*/site-packages)/dev.pth"
	grep -v '^openai==' constraints.txt > $(VENV)/verifiers/constraints.txt
	$(VENV)/verifiers/bin/python -m pip install -c $(VENV)/verifiers/constraints.txt -e ".[verifiers]"
	touch $@
