PYTHON ?= python3
VENV ?= .venv
SEED ?= 0
BIN := $(VENV)/bin

.PHONY: run serve test test-slow test-all stress lint bench

run: $(VENV)/.installed
	$(BIN)/python examples/quickstart.py

serve: $(VENV)/.installed-examples
	$(BIN)/uvicorn examples.service.app:app

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -m "not slow" --numprocesses auto --maxprocesses 4

# Child processes, real servers, models, TensorFlow and the benchmarks' peers.
test-slow: $(VENV)/.installed-test-all
	$(BIN)/python -m pytest -m slow

test-all: test test-slow

# A million mixed jobs, and then fewer with a thread switch at almost every chance.
stress: $(VENV)/.installed-test
	$(BIN)/python -W error -m tests.stress --seed $(SEED)
	$(BIN)/python -W error -m tests.stress --seed $(SEED) --jobs 50000 --switch-interval 1e-6

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every script in benchmarks/, but not the modules that they share.
bench: $(VENV)/.installed-peers
	set -e; for script in $$(grep -l '^if __name__ == "__main__"' benchmarks/*.py); do \
	  printf '\n# %s\n\n' $$script; $(BIN)/python $$script; \
	done

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
