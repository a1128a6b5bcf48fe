# Each target makes the virtual environment it needs, so Python 3.11 or later and make are enough.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PARALLEL := -n auto --maxprocesses 4 --dist worksteal

.PHONY: run test test-all test-gpu test-windows test-arm lint docs bench clean

run: $(VENV)/.core
	$(BIN)/gradloom train lenet $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest $(PARALLEL) -m "not slow" $(ARGS)

test-all: $(VENV)/.test
	$(BIN)/pytest $(PARALLEL) $(ARGS)

test-gpu: $(VENV)/.test $(VENV)/.cuda
	GRADLOOM_TEST_GPU=1 $(BIN)/pytest $(PARALLEL) -m gpu $(ARGS)

# Under Wine and qemu. These two also need Debian's apt and micromamba.
test-windows test-arm: test-%: $(VENV)/.core
	$(BIN)/python -m tests.platforms $* $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check src tests benchmarks examples
	$(BIN)/ruff format --check src tests benchmarks examples
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) .venv-arm .venv-windows site .mypy_cache .pytest_cache .ruff_cache .import_linter_cache

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.docs $(VENV)/.bench $(VENV)/.cuda: $(VENV)/.%: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
