PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet
CPU_TORCH := torch==2.13.0

.PHONY: demo test lint cuda

demo: $(VENV)/.demo-ready
	$(BIN)/python -m models.demo build/demo.onnx
	$(BIN)/tensorcse optimize build/demo.onnx build/demo.optimized.onnx --check
	$(BIN)/tensorcse optimize build/demo.onnx build/demo.lean.onnx --memory-budget 10% --input-shape 1,2048

test: $(VENV)/.test-ready
	$(BIN)/python -m pytest

lint: $(VENV)/.test-ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# In the environment at hand, since the one below has no CUDA build of PyTorch.
cuda:
	$(PYTHON) -m benchmarks.cuda

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The index's torch is a CUDA build of several GB, so a wheel on this machine comes first.
$(VENV)/.demo-ready: pyproject.toml | $(BIN)/python
	$(PIP) install 'pip>=25.1'
	if ! $(PIP) show torch 2>/dev/null && $(PIP) install --no-index --no-deps $(CPU_TORCH) 2>/dev/null; \
	then $(PIP) install $(CPU_TORCH); fi
	$(PIP) install --editable '.[onnxruntime]'
	touch $@

$(VENV)/.test-ready: $(VENV)/.demo-ready
	$(PIP) install --editable '.[all]' --group test
	touch $@
