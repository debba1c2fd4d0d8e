# Each target creates .venv if it has to. docs/commands.md describes the variables.
PYTHON ?= python3
TORCH ?= torch>=2.7
ARGS ?=

BIN := .venv/bin

.PHONY: demo doctor test lint docs bench

demo doctor: .venv/.ready
	$(BIN)/gpusample $@ $(ARGS)

test: .venv/.ready-dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)
	$(MAKE) lint

lint: .venv/.ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A warning fails the build: a broken link, an unlisted page, or a public name with no docstring.
docs: .venv/.ready-dev
	$(BIN)/python -m sphinx --fail-on-warning --fresh-env --quiet --conf-dir docs . site $(ARGS)

bench: .venv/.ready-dev
	$(BIN)/python -m benchmarks $(ARGS)

# pip is the last thing that venv makes, so a run that failed halfway is done again.
$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gpusample needs Python 3.11 or later; name one with PYTHON=")'
	$(PYTHON) -m venv .venv

.venv/.ready: pyproject.toml scripts/install.py | $(BIN)/pip
	$(BIN)/python scripts/install.py --torch='$(TORCH)'
	touch $@

.venv/.ready-dev: pyproject.toml scripts/install.py | $(BIN)/pip
	$(BIN)/python scripts/install.py --torch='$(TORCH)' --dev
	touch .venv/.ready $@
