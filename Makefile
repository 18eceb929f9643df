# Each target sets up its own environment. To use another Python: make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python -m
# The folder with cpu_act.csv, kin8nm.csv and cascaded_tanks.csv, which docs/results/README.md tells you where to get.
DATA ?= data

.PHONY: demo test lint bench reproduce

demo: $(VENV)/.experiments
	$(RUN) experiments.demo

test: $(VENV)/.test
	$(RUN) pytest -q -n auto --dist worksteal $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.experiments $(VENV)/.peers
	$(RUN) experiments.bench $(ARGS)
	$(RUN) experiments.bench_context

$(VENV)/bin/uv:
	$(PYTHON) -m venv $(VENV)
	$(RUN) pip install --quiet --disable-pip-version-check uv

# One stamp per extra.
$(VENV)/.%: pyproject.toml | $(VENV)/bin/uv
	$(VENV)/bin/uv pip install --quiet --compile-bytecode --python $(VENV)/bin/python --editable ".[$*]"
	touch $@
