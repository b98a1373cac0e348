PYTHON ?= python3
BIN = .venv/bin

# Modules are compiled as they are first used, which is quicker than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all test-oldest gpu-check lint ui benchmarks

# Hydra overrides go in ARGS: make run ARGS="profiler.wait=1"
run: .venv/.base
	$(BIN)/fitprof-train $(ARGS)

# These start many processes, and take two thirds of the time.
SLOW = app cli/test_plan.py session tracking tune/test_trials.py tune/test_other_loops.py test_docs.py test_drygpu.py test_examples.py

test: .venv/.test
	$(BIN)/pytest -n 2 --dist worksteal -q $(SLOW:%=--ignore=tests/%) $(ARGS)

test-all: .venv/.test .venv/deepspeed
	$(BIN)/pytest -n 2 --dist worksteal -q $(ARGS)

# These use no library that has a lower bound, or only repeat what others try on it.
NOT_ON_OLDEST = analysis cli render test_docs.py test_drygpu.py test_layout.py tune/test_search.py

test-oldest: .venv-oldest/.test
	.venv-oldest/bin/pytest -n 2 --dist worksteal -q $(NOT_ON_OLDEST:%=--ignore=tests/%) $(ARGS)

# It installs nothing: a machine with a GPU has its own torch. PYTHON names another than .venv's.
GPU_PYTHON = $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON))

gpu-check:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON) -m benchmarks.gpu_check

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ui: .venv/.base
	$(BIN)/mlflow ui --backend-store-uri sqlite:///mlflow.db

benchmarks: .venv/.bench
	for name in whole_run own_work overhead other_loops first_step trace_memory long_run changes running_job \
		estimator_speed estimator_accuracy estimator_convolutions estimator_coverage plan_speed trace_speed job_speed advice gate ranks tune; do \
		$(BIN)/python -m benchmarks.$$name || exit 1; done
	$(BIN)/python -m benchmarks.slow_runs.score benchmarks/slow_runs/round3
	$(BIN)/python -m benchmarks.slow_runs.score benchmarks/slow_runs/sound

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --no-compile -e '.[test,lint]'
	touch $@ .venv/.base

# In a folder of its own, with those of its dependencies that .venv lacks.
.venv/deepspeed: | .venv/.test
	$(BIN)/pip install -q --no-compile --no-deps --target $@ deepspeed einops hjson msgpack ninja py-cpuinfo

.venv-oldest/.test: pyproject.toml .ci/install-oldest
	.ci/install-oldest .venv-oldest
	touch $@

.venv/.bench: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[bench]'
	touch $@ .venv/.base
