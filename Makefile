PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet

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

# In the environment at hand, so that it downloads nothing.
cuda:
	python3 -m benchmarks.cuda

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo-ready: pyproject.toml | $(BIN)/python
	$(PIP) install --editable '.[onnxruntime]'
	touch $@

$(VENV)/.test-ready: $(VENV)/.demo-ready
	$(PIP) install --editable '.[all]' --group test
	touch $@
