PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: help demo test soak lint bench
.DELETE_ON_ERROR:

help:
	@echo 'make demo   run a hub on a local Kubernetes with made-up GPUs (ARGS="--port 8001")'
	@echo 'make test   run the tests (ARGS="-k quota")'
	@echo 'make soak   run the slow tests of faults, crowds, upgrades, alerts and images'
	@echo 'make lint   check style, types and the import contracts'
	@echo 'make bench  measure each part beside its floor or peer (ARGS="dispatch hub")'

demo: $(VENV)/.installed-demo
	@exec $(BIN)/gpu-spawner demo $(ARGS)

test: $(VENV)/.installed-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

soak: $(VENV)/.installed-test
	$(BIN)/pytest --numprocesses 2 tests/soak $(ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-test
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.installed-demo: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check --editable '.[demo]'
	@touch $@

$(VENV)/.installed-test: setup.cfg | $(BIN)/pip
	@echo 'Installing into $(VENV)'
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[demo,test]'
	@$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade \
		--target $(VENV)/jupyterhub5 'jupyterhub<6'
	@touch $@ $(VENV)/.installed-demo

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
