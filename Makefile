PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

PYTEST := -m pytest --numprocesses 2 --dist worksteal --timeout 600

# CUDA has an environment of its own, so that the other targets stay light.
CUDA_PYTHON := .venv-cuda/bin/python
CUDA_READY := .venv-cuda/.ready
CUDA_PACKAGES := torch==2.14.1 nvidia-cuda-crt==13.0.88
EMULATED := TORCH_CPP_LOG_LEVEL=ERROR $(CUDA_PYTHON) -m tests.emucuda
HAS_GPU := $(CUDA_PYTHON) -c "import sys, torch; sys.exit(not torch.cuda.is_available())"
EMULATED_TESTS := $(EMULATED) --devices 2 $(PYTEST) --full --no-skips

OLDEST_PYTHON ?= python3.10
OLDEST_BIN := .venv-oldest/bin
OLDEST_READY := .venv-oldest/.ready

.PHONY: demo demo-cuda test test-full test-cuda test-oldest lint bench

demo: $(READY)
	$(BIN)/python examples/demo.py

demo-cuda: $(CUDA_READY)
	if $(HAS_GPU); then $(CUDA_PYTHON) examples/demo.py; else $(EMULATED) examples/demo.py; fi

test: $(READY)
	$(BIN)/python $(PYTEST)

test-full: $(READY)
	$(BIN)/python $(PYTEST) --full

# Only the emulator can refuse one chosen allocation, so the sweeps run there even beside a real GPU.
test-cuda: $(CUDA_READY)
	if $(HAS_GPU); then \
		$(CUDA_PYTHON) -m pytest --full -m cuda && $(EMULATED_TESTS) -m "cuda and emulated"; \
	else \
		$(EMULATED_TESTS) -m cuda; \
	fi

test-oldest: $(OLDEST_READY)
	$(OLDEST_BIN)/python $(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY) $(CUDA_READY)
	$(BIN)/python -m benchmarks
	$(EMULATED) -m benchmarks

# torch goes first, so that no other package chooses its build.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# Every other version is that of constraints.txt. The last command compiles the emulator.
$(CUDA_READY): pyproject.toml constraints.txt Makefile
	$(PYTHON) -m venv .venv-cuda
	grep -v '^torch==' constraints.txt > .venv-cuda/constraints.txt
	$(CUDA_PYTHON) -m pip install --quiet --constraint .venv-cuda/constraints.txt $(CUDA_PACKAGES)
	$(CUDA_PYTHON) -m pip install --quiet --constraint .venv-cuda/constraints.txt --editable ".[dev]"
	$(EMULATED) -c ""
	touch $@

$(OLDEST_READY): pyproject.toml constraints-oldest.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest
	$(OLDEST_BIN)/python -m pip install --quiet --upgrade pip
	$(OLDEST_BIN)/python -m pip install --quiet --constraint constraints-oldest.txt --editable ".[dev]"
	touch $@
