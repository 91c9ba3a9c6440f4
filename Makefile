# Every target builds the virtual environment that it needs, under .venvs/.
# To choose its versions: make test PYTHON=python3.12 JAX=0.12.2

ifndef PYTHON
PYTHON := $(shell .ci/find-python)
endif
PYTHON_VERSION := $(if $(PYTHON),$(shell "$(PYTHON)" -c 'import sys; print("%d.%d" % sys.version_info[:2])'))
ifeq ($(PYTHON_VERSION),)
$(error No Python to run. Name one with PYTHON=/path/to/python3)
endif

# We measure on 0.11.2, which needs Python 3.12.
JAX := $(if $(filter 3.11,$(PYTHON_VERSION)),0.10.2,0.11.2)

# Empty without an NVIDIA GPU. CUDA 13 needs driver 580.
CUDA := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk 'NR == 1 && /^[0-9]/ { print ($$1 + 0 >= 580 ? "cuda13" : "cuda12") }')

VENV := .venvs/python$(PYTHON_VERSION)-jax$(JAX)$(if $(CUDA),-$(CUDA))
# Exact versions of all that is installed, so that a new release elsewhere cannot break a clone.
PINS := .ci/pins/jax$(JAX).txt
RUN := $(VENV)/bin/python -m

# The demo's model is so small that a GPU would spend longer compiling than a CPU does training.
HRM := JAX_PLATFORMS=cpu $(RUN) hrm
PUZZLE := .3....8.5...82...1.6...53.42...314..1...96.....42..........96....8.........7...58

# Packages are compiled on first import. Without that cache, each process would lose seconds to JAX.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint venv pins

demo: $(VENV)/ready
	$(RUN) benchmarks.demo
	echo $(PUZZLE) | $(HRM) solve
	rm -rf build/demo
	$(HRM) data --generate=sudoku4 --count=5000 --test_count=1000 --out=build/demo/data
	$(HRM) train --preset=tiny --data=build/demo/data --out=build/demo/run
	$(HRM) eval --checkpoint=build/demo/run --data=build/demo/data
	echo 1.3..4.22.4..3.1 | $(HRM) solve --checkpoint=build/demo/run

# Left to itself, the first worker would take three quarters of a GPU's memory. The workers must
# take the tests in order, for tests/compiling.py.
test: $(VENV)/ready
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(RUN) pytest -n 2 --dist load --maxschedchunk 64 $(PYTEST_FLAGS)

lint: $(VENV)/ready
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy

venv: $(VENV)/ready
	@echo $(VENV)

pins:
	rm -f $(PINS) $(VENV)/ready
	$(MAKE) venv
	$(RUN) pip freeze --exclude-editable >$(PINS)

# The stamp comes last, so an interrupted install starts again from nothing.
$(VENV)/ready: pyproject.toml $(wildcard $(PINS))
	"$(PYTHON)" -m venv --clear $(VENV)
	$(RUN) pip install --quiet --no-compile $(addprefix --constraint ,$(wildcard $(PINS))) \
		--editable '.[test,lint]' 'jax$(if $(CUDA),[$(CUDA)])==$(JAX)'
	touch $@
