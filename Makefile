PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Both runtimes own the `onnxruntime` import name, so the second lives in a folder of its own.
TRAINING_RUNTIME := .venv/training-runtime

.PHONY: install demo test test-quick test-training-runtime operators lint format

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable ".[cpu,recipes,dev]"
	touch $@

$(TRAINING_RUNTIME): | install
	$(PIP) --no-deps --target $@ onnxruntime-training-cpu

demo: install
	$(BIN)/memopt train recipe=demo

test: install
	$(BIN)/pytest

test-quick: install
	$(BIN)/pytest -m "not slow"

test-training-runtime: $(TRAINING_RUNTIME)
	PYTHONPATH=$(abspath $<) $(BIN)/python -c "import onnxruntime.training"
	PYTHONPATH=$(abspath $<) $(BIN)/pytest tests/engine

# The tests compile these as they need them; this does it ahead.
operators: install
	$(BIN)/python -m tests.support.operators

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
