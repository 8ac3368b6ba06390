PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Both runtimes own the `onnxruntime` import name, so the second lives in a folder of its own.
TRAINING_RUNTIME := .venv/training-runtime
OLD_LIGHTNING := .venv/lightning-2.4
# They bring SciPy, which transformers and torchmetrics would then import in every test's process.
HYDRA_PLUGINS := .venv/hydra-plugins
OLDEST_LIGHTNING := lightning==2.4.0 pytorch-lightning==2.4.0
# The sets of `test-versions`. What a set does not name is the newest release.
VERSIONS_oldest := torch==2.10.0 $(OLDEST_LIGHTNING)
VERSIONS_newest :=
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest
PAIRS := --numprocesses 2
QUICK := $(PAIRS) -m "not (slow or ranks or exhaustive)"
# The tests of what differs between Lightning's releases, or uses its private APIs.
BY_LIGHTNING := test_compat.py trainer/test_one_device.py trainer/test_out_of_memory.py trainer/test_preemption.py \
	trainer/test_resuming.py trainer/test_checkpoints.py callbacks/test_recovery.py
BY_RUNTIME := test_kernels.py test_rules.py test_runtime.py

.PHONY: install demo test test-all test-quick test-gpu test-versions test-old-lightning test-training-runtime test-hydra-plugins operators lint format

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable ".[cpu,recipes,dev]"
	touch $@

$(TRAINING_RUNTIME): | install
	$(PIP) --no-deps --target $@ onnxruntime-training-cpu

$(OLD_LIGHTNING): | install
	$(BIN)/pip install --quiet --no-deps --target $@ $(OLDEST_LIGHTNING)

$(HYDRA_PLUGINS): | install
	$(PIP) --target $@ hydra-optuna-sweeper hydra-submitit-launcher

demo:
	$(PYTHON) -m venv .venv
	$(PIP) torch lightning transformers psutil onnx onnxruntime platformdirs
	$(BIN)/python -m benchmarks.demo

# Two at a time, except those with ranks of their own: gloo takes several times as long when it shares its cores.
test: install
	$(PYTEST) $(PAIRS) -m "not (ranks or exhaustive)"; first=$$?; $(PYTEST) -m "ranks and not exhaustive" && exit $$first

test-all: test
	$(PYTEST) -m exhaustive

test-quick: install
	$(PYTEST) $(QUICK)

# In the active environment, which has your CUDA build of PyTorch: pip install -e ".[cuda,recipes,dev]"
test-gpu:
	MEMOPT_TEST_DEVICE=cuda $(PYTHON) -m pytest

test-versions: test-versions-oldest test-versions-newest

test-versions-%:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --upgrade --upgrade-strategy eager --editable ".[cpu,recipes,dev]" $(VERSIONS_$*)
	$(subst $(BIN),.venv-$*/bin,$(PYTEST)) -m "not slow"

test-old-lightning: $(OLD_LIGHTNING)
	PYTHONPATH=$(abspath $<) $(BIN)/python -c "import lightning; assert lightning.__version__ == '2.4.0'"
	PYTHONPATH=$(abspath $<) $(PYTEST) -m "not (slow or exhaustive)" $(BY_LIGHTNING:%=tests/%)

test-training-runtime: $(TRAINING_RUNTIME)
	PYTHONPATH=$(abspath $<) $(BIN)/python -c "import onnxruntime.training"
	PYTHONPATH=$(abspath $<) OMP_NUM_THREADS=1 $(BIN)/pytest $(BY_RUNTIME:%=tests/engine/%)

test-hydra-plugins: $(HYDRA_PLUGINS)
	PYTHONPATH=$(abspath $<) $(PYTEST) tests/cli/test_sweepers.py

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
