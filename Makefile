PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Both runtimes own the `onnxruntime` import name, so the second lives in a folder of its own.
TRAINING_RUNTIME := .venv/training-runtime
OLD_LIGHTNING := .venv/lightning-2.4
# They bring SciPy, which transformers and torchmetrics would then import in every test's process.
HYDRA_PLUGINS := .venv/hydra-plugins
# It asks for torchvision, which transformers would then import in every test's process.
LITDATA := .venv/litdata
OLDEST_LIGHTNING := lightning==2.4.0 pytorch-lightning==2.4.0
# The sets of `test-versions`. What a set does not name is the newest release.
VERSIONS_oldest := torch==2.10.0 $(OLDEST_LIGHTNING)
VERSIONS_newest :=
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest
PAIRS := --numprocesses 2
TIMED = $(PAIRS) --dist worksteal --durations 20 --junitxml build/$@.xml
EMULATOR := .venv/cuda-emulator
EMULATED := PYTHONPATH=$(abspath $(EMULATOR))/site MEMOPT_TEST_DEVICE=cuda
AS_T4 := $(EMULATED) CUDA_EMULATOR_CAPABILITY=75 $(PYTEST) -k "(16-mixed and not bf16) or loss_scal or overflow"
LINES := $(abspath build/lines)
# The tests of what differs between Lightning's releases, or uses its private APIs.
BY_LIGHTNING := _compat/test_features.py trainer/test_one_device.py budget/test_out_of_memory.py trainer/test_preemption.py \
	trainer/test_resuming.py trainer/test_stopping_anywhere.py::test_on_one_device \
	trainer/test_checkpoints.py callbacks/test_recovery.py trainer/test_background_saves.py
BY_RUNTIME := test_kernels.py test_rules.py test_runtime.py

.PHONY: install demo test test-all test-quick emulator test-cuda test-cuda-core cuda-coverage test-gpu test-versions \
	test-old-lightning test-training-runtime test-hydra-plugins test-litdata operators lint format

install: .venv/installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# By itself first, so that its operators can compile while the rest is installed.
$(BIN)/deepspeed: | $(BIN)/pip
	$(PIP) deepspeed "setuptools>=69"

.venv/installed: pyproject.toml constraints.txt | $(BIN)/deepspeed
	$(PIP) --editable ".[cpu,recipes,dev]"
	touch $@

$(TRAINING_RUNTIME): | install
	$(PIP) --no-deps --target $@ onnxruntime-training-cpu

$(OLD_LIGHTNING): | install
	$(BIN)/pip install --quiet --no-deps --target $@ $(OLDEST_LIGHTNING)

$(HYDRA_PLUGINS): | install
	$(PIP) --target $@ hydra-optuna-sweeper hydra-submitit-launcher

$(LITDATA): | install
	$(PIP) --no-deps --target $@ litdata obstore tifffile

demo: | $(BIN)/pip
	$(PIP) torch lightning transformers psutil onnx onnxruntime platformdirs
	$(BIN)/python -m benchmarks.demo

test: install operators
	$(PYTEST) $(TIMED) -m "not exhaustive"

test-all: install operators emulator
	MEMOPT_TEST_FOREIGN=write $(PYTEST) $(TIMED)
	$(EMULATED) $(PYTEST) tests/test_benchmarks.py

test-quick: install
	$(PYTEST) $(PAIRS) -m "not (slow or ranks or exhaustive)"

emulator: | $(BIN)/pip
	$(BIN)/python tools/cuda-emulator/build.py $(EMULATOR)

test-cuda: install emulator
	$(EMULATED) $(BIN)/python tools/cuda-emulator/selftest.py
	$(EMULATED) $(BIN)/python -m tests.support.operators
	$(EMULATED) $(PYTEST) $(TIMED) -m "not exhaustive"
	$(AS_T4) -m "not exhaustive"

test-cuda-core: install emulator
	$(EMULATED) $(PYTEST) $(TIMED) -m "cuda_core and not exhaustive"
	$(AS_T4) tests/device/test_cuda_paths.py

cuda-coverage: install
	rm -rf $(LINES)
	MEMOPT_TEST_LINES=$(LINES)/cpu $(MAKE) test
	MEMOPT_TEST_LINES=$(LINES)/cuda $(MAKE) test-cuda
	$(BIN)/python -m tests.support.lines $(LINES)/cpu $(LINES)/cuda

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
	PYTHONPATH=$(abspath $<) $(PYTEST) $(PAIRS) -m "not (slow or exhaustive)" $(BY_LIGHTNING:%=tests/%)

test-training-runtime: $(TRAINING_RUNTIME)
	PYTHONPATH=$(abspath $<) $(BIN)/python -c "import onnxruntime.training"
	PYTHONPATH=$(abspath $<) $(PYTEST) -m "not exhaustive" $(BY_RUNTIME:%=tests/engine/%)

test-hydra-plugins: $(HYDRA_PLUGINS)
	PYTHONPATH=$(abspath $<) $(PYTEST) tests/cli/test_sweepers.py

test-litdata: $(LITDATA)
	PYTHONPATH=$(abspath $<) $(BIN)/python -c "import litdata"
	PYTHONPATH=$(abspath $<) $(PYTEST) -m "not exhaustive" tests/trainer/data -k litdata

# DeepSpeed would compile these in the middle of a test, and take three times as long.
operators: | $(BIN)/deepspeed
	$(BIN)/python -m tests.support.operators

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
