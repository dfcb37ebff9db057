PYTHON ?= python3
VENV ?= .venv
PIP := $(VENV)/bin/pip install --quiet
PYTEST := $(VENV)/bin/pytest --numprocesses auto --dist loadfile

# The extra that matches the driver, such as cu13. CUDA 13 has dropped sm_70. Empty where there is no driver.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
VOLTA := $(filter 7.0,$(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null))
EXTRA := $(if $(CUDA),$(if $(filter 12,$(CUDA))$(VOLTA),cu12,cu13))
ifeq ($(EXTRA),)
FOR_TESTS := '.[test]' --group no-gpu
else
FOR_TESTS := '.[test,$(EXTRA)]'
endif

# All that the compiled call path is built from.
COMPILED := pyproject.toml setup.py $(wildcard allsum/*/csrc/*) allsum/collectives/algorithms/device/parameters.cuh

.PHONY: run test lint clean

run: $(VENV)/.installed
	$(VENV)/bin/allsum bench --ranks 2

# The tests start thousands of processes. Where Python may not write bytecode, each would compile the package again.
test: $(VENV)/.installed-for-tests
	$(VENV)/bin/python -m compileall -q allsum tests
ifeq ($(EXTRA),)
	$(PYTEST) $(ARGS)
else
# Workers share the GPU's channels, which limits their number: see CONTRIBUTING.md.
	CUDA_DEVICE_MAX_CONNECTIONS=4 $(PYTEST) --maxprocesses 16 tests/kernels $(ARGS)
	$(PYTEST) --maxprocesses 3 --ignore tests/kernels $(ARGS)
endif

lint: $(VENV)/.installed-for-tests
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

clean:
	rm -rf $(VENV) build dist *.egg-info allsum/runtime/*.so

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

# With this folder, the tests also compile kernels as the cu12 extra would.
$(VENV)/nvrtc12: | $(VENV)/.installed-for-tests
	$(PIP) --target $@ --group nvrtc12

$(VENV)/.installed: $(COMPILED) | $(VENV)/bin/pip
	$(PIP) --editable '.$(if $(EXTRA),[$(EXTRA)])'
	touch $@

$(VENV)/.installed-for-tests: $(COMPILED) | $(VENV)/bin/pip
	$(PIP) 'pip>=25.1'
	$(PIP) --editable $(FOR_TESTS) --group lint
	touch $@
