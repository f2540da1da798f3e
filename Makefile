# Every target but check-device makes its own virtual environment. You need Python 3.11+ and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -rfEs -n 2 --dist loadfile

.PHONY: demo test test-slow torch-env test-torch test-keras-hub test-exhaustive lint benchmark gpu-compiler check-device

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.test
	$(PYTEST) -m "not slow and not exhaustive" $(TESTS)

# Notebooks, examples, the code in the docs, whole runs with other libraries, several processes,
# killed runs, and steps for GPUs.
test-slow: $(VENV)/.test gpu-compiler
	$(PYTEST) -m "slow and not exhaustive"

# The remaining combinations of models and meshes, the longest runs, and the benchmarks' own scripts.
# Not in CI.
test-exhaustive: $(VENV)/.test
	$(PYTEST) -m exhaustive

# `jdp.torch`, with its page and notebook. It has an environment of its own, so that the others need
# no PyTorch. MARKS=exhaustive runs the remaining architectures, and TORCH= names another release.
TORCH ?= torch==2.13.0
MARKS ?= not exhaustive
test-torch: torch-env
	.venv-torch/bin/python -m pytest -q -rfEs -n 2 -m "$(MARKS)" tests/torch_fit

torch-env:
	$(MAKE) .venv-torch/.test-torch VENV=.venv-torch ALSO="$(TORCH)"

# KerasHub's own tasks. It needs an older Keras than the other tests, and TensorFlow. Not in CI.
test-keras-hub:
	$(MAKE) .venv-keras-hub/.test-keras-hub VENV=.venv-keras-hub
	.venv-keras-hub/bin/python -m pytest -q tests/keras_hub_fit

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/run.py

# XLA's GPU compiler, which needs no GPU. It is installed once for each release of jaxlib. Where
# pip has none, make goes on, and the tests that need it are skipped.
gpu-compiler: $(VENV)/.test
	-$(BIN)/python benchmarks/gpu_plugin.py

# This runs in your own Python, since the JAX in $(VENV) sees no GPU or TPU. A plugin works only
# with its own release of JAX, so the advice has pip resolve them together.
check-device:
	@$(PYTHON) -c 'import jdp, flax.linen, psutil' \
		|| { echo 'First run: $(PYTHON) -m pip install . flax "jax[cuda12]" (or "jax[tpu]")'; exit 1; }
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) benchmarks/device.py $(OPTIONS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "jdp needs Python 3.11 or later: run make with PYTHON=python3.11"; exit 1; }
	$(PYTHON) -m venv $(VENV)

# Installs the package with one set of extras. ALSO has any further arguments for pip.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(ALSO)
	@touch $@
