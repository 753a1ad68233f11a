# Each target sets up the environment that it needs, with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
UV ?= $(BIN)/uv
INSTALL := $(BIN)/python -m pip install -qq --disable-pip-version-check --constraint constraints.txt
BACKEND_TESTS := $(addprefix tests/lattice/, test_backends.py test_conformance.py test_stored.py \
	layers/test_fit.py constraints/test_projections.py)
export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: demo test test-tutorials test-backends lint docs benchmark constraints

# The two settings spare the demo TensorFlow's notices about hardware.
demo: $(VENV)/.base
	@TF_CPP_MIN_LOG_LEVEL=3 TF_ENABLE_ONEDNN_OPTS=0 $(BIN)/python -m tf_energy.demo

# In three sets of fresh processes, as TensorFlow keeps some memory for every graph that it has run.
test: $(VENV)/.dev
	failed=0; for part in tests/lattice tests/rbm "--ignore tests/lattice --ignore tests/rbm"; do \
		$(BIN)/python -m pytest -n 2 --dist loadfile -m "not tutorial" $$part || failed=1; \
	done; exit $$failed

test-tutorials: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 -m tutorial tests/test_manual.py

test-backends: $(VENV)/jax $(VENV)/torch | $(VENV)/.dev
	for backend in jax torch; do \
		KERAS_BACKEND=$$backend PYTHONPATH=$(abspath $(VENV))/$$backend \
			$(BIN)/python -m pytest -n 2 --dist loadfile $(BACKEND_TESTS) || exit; \
	done

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks.lattice_ensemble

# Pins what pyproject.toml has gained, for every Python and platform. `UPGRADE=1` moves all pins.
# TensorFlow pins h5py itself, differently in the wheel for each Python. The last releases of
# backports.strenum refuse our Pythons, which pip heeds and uv does not.
constraints: | $(UV)
	$(UV) pip compile pyproject.toml --all-extras --universal --python-version 3.11 --quiet \
		--no-emit-package h5py --no-emit-package backports.strenum --no-annotate \
		--custom-compile-command "make constraints" --output-file constraints.txt $(if $(UPGRADE),--upgrade)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(INSTALL) uv

# An isolated build would take the newest setuptools, whatever the constraints say.
$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing TensorFlow and the rest into $(VENV). This takes a few minutes, once."
	@$(INSTALL) setuptools
	@$(INSTALL) --no-build-isolation --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --no-build-isolation --editable ".[dev]"
	@touch $@

# Each in a folder of its own, since Keras would import them in every other test.
$(VENV)/jax: | $(VENV)/.dev
	$(INSTALL) --target $@ --no-deps jax==0.10.2 jaxlib==0.10.2

$(VENV)/torch: | $(VENV)/.dev
	$(INSTALL) --target $@ torch==2.13.0 fsspec==2026.9.0 networkx==3.6.1 sympy==1.14.0 mpmath==1.3.0
