# Each target sets up its own environment. To use another Python: make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python -m
# gymnax holds JAX back. To test the newest JAX, set EXTRAS= in a new environment.
EXTRAS ?= gymnax
# The folder with cpu_act.csv, kin8nm.csv and cascaded_tanks.csv, if you have them. The results pages credit them.
DATA ?= data

.PHONY: demo test seeds lint bench reproduce

demo: $(VENV)/.experiments
	$(RUN) experiments.demo

test: $(VENV)/.test $(addprefix $(VENV)/.,$(EXTRAS))
	$(RUN) pytest -q -n auto --dist worksteal $(ARGS)

# The tests again on other seeds. Run it after adding or changing a test of a learned result.
seeds:
	for seed in 1 2 3 4; do SEED=$$seed $(MAKE) test ARGS='-m "not examples" $(ARGS)' || exit; done

lint: $(VENV)/.test $(VENV)/.lint
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.experiments $(VENV)/.peers
	$(RUN) experiments.bench $(ARGS)
	$(RUN) experiments.bench_context

# Some hours on 2 cores. The tables are printed and kept in results/; the pictures in docs/ are replaced.
reproduce: $(VENV)/.experiments $(VENV)/.peers
	for name in demo tree_figures stress few_trials kiln tuning table rig control wear memory populations joined; do $(RUN) experiments.$$name || exit; done
	$(RUN) experiments.bandits --methods default paper MLP Thompson SmoothCB CATS constant uniform
	$(RUN) experiments.damage --seeds 8
	$(RUN) experiments.sensors $(addprefix --csv ,$(wildcard $(DATA)/cascaded_tanks.csv))
	$(RUN) experiments.dhp_peers --methods DHP SAC PPO
	$(RUN) experiments.episodes --methods tree SAC PPO
	$(RUN) experiments.robots --seeds 5 --methods tree SAC
	$(RUN) experiments.discerners --seeds 8
	$(RUN) experiments.learned --seeds 3
	$(RUN) experiments.thrower --seeds 8
	$(RUN) experiments.recordings --seeds 8 $(addprefix --csv ,$(wildcard $(DATA)/cascaded_tanks.csv))
	$(if $(wildcard $(DATA)/cpu_act.csv),$(RUN) experiments.table --csv $(DATA)/cpu_act.csv --target usr --out results/cpu_act)
	$(if $(wildcard $(DATA)/kin8nm.csv),$(RUN) experiments.table --csv $(DATA)/kin8nm.csv --target y --out results/kin8nm)
	$(MAKE) bench
	for file in docs/figures/*; do cp "results/$$(basename $$file | sed 's|-|/|')" $$file || exit; done

$(VENV)/bin/uv:
	$(PYTHON) -m venv $(VENV)
	$(RUN) pip install --quiet --disable-pip-version-check uv

# One stamp per extra.
$(VENV)/.%: pyproject.toml | $(VENV)/bin/uv
	$(VENV)/bin/uv pip install --quiet --python $(VENV)/bin/python --editable ".[$*]"
	touch $@
