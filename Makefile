PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Runs a command with the demo's own Node.js, from conda-forge, on its PATH.
WITH_NODE := $(BIN)/python -m gpu_spawner.demo.binaries
PYTEST := $(BIN)/pytest --dist loadfile --no-loadscope-reorder
LAB_PACKAGES := lab/node_modules/.package-lock.json
LAB_WHEEL := dist/gpu_spawner_lab-*.whl

.PHONY: help demo lab test soak lint bench screenshots
.DELETE_ON_ERROR:

help:
	@echo 'make demo   run three labs and a class on a local Kubernetes with made-up GPUs (ARGS=--empty)'
	@echo 'make lab    build the JupyterLab extension as a wheel in dist/'
	@echo 'make test   run the tests (ARGS="-k quota")'
	@echo 'make soak   run the long trials of outages, crowds, upgrades, alerts and images'
	@echo 'make lint   check style, types and the import contracts'
	@echo 'make bench  measure each part beside its floor or peer (ARGS="dispatch hub")'
	@echo 'make screenshots  take the pictures in docs/images again, from the demo'

demo: $(VENV)/.installed-demo
	@$(MAKE) --silent $(VENV)/.installed-lab || \
		echo 'The JupyterLab extension could not be built, so the demo runs without it.' >&2
	@exec $(BIN)/gpu-spawner demo --department $(ARGS)

lab: $(LAB_PACKAGES)
	@echo 'Building the JupyterLab extension into dist/'
	@rm -rf lab/labextension $(LAB_WHEEL)
	@$(WITH_NODE) $(BIN)/pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist ./lab

# Tests spend much of their time waiting, so four workers suit two cores. tests/conftest.py sets the order.
test: $(VENV)/.installed-test $(VENV)/.installed-lab
	$(PYTEST) --numprocesses 4 -m 'not soak' $(ARGS)

soak: $(VENV)/.installed-test $(VENV)/.installed-lab
	$(PYTEST) --numprocesses 2 -m soak $(ARGS)

lint: $(VENV)/.installed-test $(LAB_PACKAGES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(WITH_NODE) npm --prefix lab run --silent lint

bench: $(VENV)/.installed-test
	$(BIN)/python -m benchmarks $(ARGS)

screenshots: $(VENV)/.installed-test $(VENV)/.installed-lab
	$(BIN)/python -m tests.docs.screenshots

$(VENV)/.installed-demo: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check --editable '.[demo]'
	@touch $@

$(VENV)/.installed-test: setup.cfg | $(BIN)/pip
	@echo 'Installing into $(VENV)'
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[demo,test]'
	@$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade \
		--target $(VENV)/jupyterhub5 'jupyterhub<6'
	@touch $@ $(VENV)/.installed-demo

$(LAB_PACKAGES): lab/package-lock.json | $(VENV)/.installed-demo
	@echo 'Downloading the tools that build the JupyterLab extension'
	@$(WITH_NODE) npm --prefix lab ci --loglevel=error

# The demo and the tests install the same wheel as a user's image does.
$(VENV)/.installed-lab: $(LAB_PACKAGES) $(wildcard lab/src/* lab/gpu_spawner_lab/*.py lab/jupyter-config/* lab/*.json lab/*.toml)
	@$(MAKE) --silent lab
	@$(BIN)/pip install --quiet --disable-pip-version-check --force-reinstall --no-deps $(LAB_WHEEL)
	@$(BIN)/pip install --quiet --disable-pip-version-check $(LAB_WHEEL)
	@touch $@

# Debian ships Python without ensurepip. The system's pip can then put pip in the environment.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo 'Python 3.11 or later is needed, and $(PYTHON) is not that. Try: make PYTHON=python3.12' >&2; \
		exit 1; }
	@if $(PYTHON) -c 'import ensurepip' 2>/dev/null; then \
		$(PYTHON) -m venv $(VENV); \
	elif $(PYTHON) -m pip --version >/dev/null 2>&1; then \
		$(PYTHON) -m venv --without-pip $(VENV) && \
		$(PYTHON) -m pip --python $(BIN)/python install --quiet pip; \
	else \
		echo '$(PYTHON) has neither ensurepip nor pip. On Debian or Ubuntu: sudo apt-get install python3-venv' >&2; \
		exit 1; \
	fi
