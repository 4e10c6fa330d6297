# Each of the main targets first makes the environment $(VENV), and builds jaxcoll into it. ARGS goes to the
# command, as in `make test ARGS="-k alltoallv"`.
PYTHON ?= python3
VENV ?= .venv

# With several GPUs, the CUDA extra that their driver supports.
GPUS := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
CUDA ?= $(if $(filter-out 0 1,$(GPUS)),$(if $(shell nvidia-smi | grep 'CUDA Version: 12'),cuda12,cuda13))

comma := ,
BIN := $(VENV)/bin
BUILT := $(VENV)/built$(CUDA:%=-%)

.PHONY: demo test bench lint setup clean

demo: setup
	$(BIN)/python examples/train_moe.py $(ARGS)

test: setup
	$(BIN)/python -m pytest $(ARGS)

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

lint: setup $(VENV)/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find cc tests benchmarks -name '*.cc' -o -name '*.h' -o -name '*.cu' | xargs $(BIN)/clang-format --dry-run --Werror

setup: $(BUILT)

clean:
	rm -rf build dist $(VENV)

$(VENV)/made:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "jaxcoll needs Python 3.11 or newer: run make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	@touch $@

$(BUILT): $(VENV)/made pyproject.toml CMakeLists.txt $(shell find cc)
	@echo "Building jaxcoll $(if $(CUDA),for $(GPUS) GPUs with $(CUDA),for CPU devices). The first time takes a few minutes."
	$(BIN)/python -m pip install --quiet --editable '.[test$(CUDA:%=$(comma)%)]' \
	  --config-settings build-dir=build/$(notdir $(VENV))
	@touch $@

$(VENV)/group-%: $(VENV)/made pyproject.toml
	$(BIN)/python -m pip install --quiet --group $*
	@touch $@
