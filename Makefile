# Each target makes the virtual environment that it needs. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
RAY_VERSION ?= 2.61.0
TORCH ?= yes
JOBS ?= 4
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# The tests start thousands of processes, each of which would compile Skate again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-ray test-lowest lint format check clean

demo: $(VENV)/.demo
	$(BIN)/python examples/fleet_m3.py

# Left to reorder the files, xdist would keep those with a few long tests for last, and end on one core.
test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

# Ray lives apart from the environment, so that nothing else can import it by accident. No signal interrupts its waits.
# When it aborts the process, its reason would be lost with pytest's capture of descriptors.
test-ray: $(VENV)/.dev $(VENV)/ray-$(RAY_VERSION)
	PYTHONPATH=$(abspath $(VENV)/ray-$(RAY_VERSION)) $(BIN)/python benchmarks/sandbox.py $(BIN)/python -m pytest --ray --timeout-method=thread --capture=sys $(ARGS)

# Each dependency is held to the lowest version that pyproject.toml declares. The benchmarks are left out,
# since old versions of their peers, such as torchrun and statsforecast, hang or compile for minutes.
test-lowest: $(VENV)-lowest/.dev
	$(VENV)-lowest/bin/python -m pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder -k "not benchmark" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

check: format lint test

clean:
	rm -rf $(VENV) $(VENV)-lowest dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(VENV)/.skate: pyproject.toml
	$(PYTHON) -c 'import sys; sys.version_info < (3, 10) and sys.exit("Skate needs Python 3.10 or newer. Set PYTHON.")'
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) --editable .
	touch $@

$(VENV)/.demo: $(VENV)/.skate examples/requirements.txt
	$(PIP_INSTALL) --requirement examples/requirements.txt --editable '.[data,serve]'
	touch $@

$(VENV)/.dev: $(VENV)/.skate $(wildcard requirements-*.txt examples/requirements.txt tests/*/requirements.txt)
ifeq ($(TORCH),yes)
	$(PIP_INSTALL) --requirement requirements-dev.txt --requirement requirements-torch.txt --editable '.[all]'
else
	$(PIP_INSTALL) --requirement requirements-dev.txt --editable '.[dashboard,data,fleet,serve,tune]'
endif
	$(PIP_INSTALL) --no-warn-conflicts 'pandas>=3; python_version >= "3.15"'
	touch $@

$(VENV)/ray-%: | $(VENV)/.skate
	$(PIP_INSTALL) --upgrade --target $@.part ray==$*
	mv $@.part $@

$(VENV)-lowest/.dev: pyproject.toml $(wildcard requirements-*.txt examples/requirements.txt tests/*/requirements.txt)
	$(PYTHON) -m venv $(@D)
	grep -ohE '(^|")[a-z-]+>=[0-9.]+' pyproject.toml requirements-torch.txt | sed 's/"//; s/>=/==/' >$(@D)/lowest.txt
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --constraint $(@D)/lowest.txt \
		--requirement requirements-test.txt accelerate lightning transformers --editable '.[all]'
	touch $@
