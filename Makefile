PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
WARM_START ?= yes
BIN = $(VENV)/bin

.PHONY: demo test lint bench docs

demo: $(VENV)/installed
	$(BIN)/aioflow run examples/delivery.py
	$(BIN)/python examples/many_sensors.py

# Tests start many processes. Compiled first, none compiles again where writing bytecode is turned off.
test: $(VENV)/installed-dev
	.ci/pages/install $(VENV)
	$(BIN)/python -m compileall -q aioflow operators sensors
	$(BIN)/pytest -n auto --dist worksteal -ra --warm-start $(WARM_START) $(TEST_ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/as-installed $(BIN)/mypy -p aioflow
	.ci/as-installed $(BIN)/lint-imports --no-cache
	.ci/pages/lint $(VENV)

bench: $(VENV)/installed-dev
	$(BIN)/python benchmarks/run.py $(BENCH_ARGS)

# In an environment of its own, so that building the site needs none of the tests' packages.
docs: .venv-docs/installed
	.venv-docs/bin/mkdocs build

.venv-docs/installed: pyproject.toml
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/pip install --quiet --disable-pip-version-check --editable ".[docs]"
	touch $@

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$(EXTRAS)]"
	touch $@
