PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
# More workers than cores, since each often waits for its cluster. Many tests start Python, so its bytecode is kept.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 4 --dist loadgroup
OFFLINE := HF_HUB_OFFLINE=1 PYTHONPATH=crds:trainer:tests:$(PYTHONPATH) $(PYTHON)
SHAPES ?= Llama-3.1-8B
# The machine that `make wheels` gathers for.
GPU_PYTHON ?= 3.12
GPU_CUDA ?= 13.0
GPU_MACHINE ?= x86_64
WITH_WHEELS := tests/offline/run.sh $(PYTHON) .wheels
GPU_TESTS := -m pytest tests/gpu --verbose -p no:cacheprovider
BENCHMARK ?= training.py --shapes $(SHAPES) --seconds 480
BUILDAH ?= buildah
TARGET ?= operator
IMAGE ?= slurmtune-$(TARGET):0.2.0
START_operator := slurmtune-operator --version
START_trainer := python3 -c 'import peft, torch, trl; print(torch.__version__)'
JOBS_LOCK := trainer/slurmtune_trainer/launcher/requirements.txt
BENCHMARKS_LOCK := trainer/slurmtune_trainer/launcher/requirements-benchmarks.txt
LOCK := $(BIN)/uv pip compile pyproject.toml --universal --python-version 3.11 --no-annotate --quiet \
	--custom-compile-command 'make lock'
CLUSTER := PYTHONPATH=tests $(BIN)/python -m localcluster

.PHONY: demo up down check test lint format crds lock simulate image bench bench-prepare bench-controller bench-sweep
.PHONY: bench-harness test-extended test-gpu test-models bench-gpu test-slurm-releases test-upgrade freeze
.PHONY: wheels test-offline bench-offline bench-kernels bench-login-node bench-sampling

demo: .venv/.operator  ## Train a small model on a local Kubernetes and Slurm, or without them if they cannot start
	@if $(CLUSTER) check; then $(CLUSTER) demo; \
	else echo "Training the same manifest with slurmtune run instead."; \
	$(MAKE) --no-print-directory .venv/.all && PYTHONPATH=tests $(BIN)/python -m localcluster.demo; fi

up: .venv/.operator  ## Start that cluster and the operator
	@$(CLUSTER) up

down: .venv/.operator  ## Stop it, or the CLUSTERS that a pattern names
	@$(CLUSTER) down --cluster '$(CLUSTERS)'

check: lint  ## Lint, types and the quick tests, with no root and no cluster
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow and not extended' tests/unit

test: lint  ## Lint, types, unit tests, and end-to-end tests on the local cluster
	$(PYTEST) -m 'not extended'

test-extended: .venv/.all  ## The costly further cases that would take `make test` over half an hour
	$(PYTEST) -m extended

test-slurm-releases: .venv/.all  ## The end-to-end tests on each Slurm release
	for release in 24.11 26.05; do SLURM_RELEASE=$$release $(PYTEST) tests/e2e || exit; done

test-models: .venv/.all  ## Every model family, from prepare to its model card's snippet
	$(BIN)/pytest --numprocesses 2 tests/models

test-upgrade: .venv/.all  ## Start runs under the operator of the commit FROM, and finish them under this one
	UPGRADE_FROM=$(or $(FROM),$(error Name a commit: make test-upgrade FROM=v0.1.0)) $(BIN)/pytest tests/e2e/test_upgrade.py

freeze: .venv/.all  ## Add the set of fixtures NAME to tests/frozen
	PYTHONPATH=tests $(BIN)/python -m frozen.freeze $(or $(NAME),$(error Name the release: make freeze NAME=0.2.0))

simulate: .venv/.all  ## 10,000 seeded histories of crashes, edits and outages
	PYTHONPATH=tests $(BIN)/python -m simulation 10000 $(WORLD)

bench: .venv/.all  ## Training beside TRL, scoring beside generate, and each optimization, in about 50 minutes
	for program in training scoring optimizations; do PYTHONPATH=tests $(BIN)/python benchmarks/$$program.py || exit; done

bench-prepare: .venv/.all  ## The figures for prepare and for the plan's memory, in about 20 minutes
	for program in prepare memory; do PYTHONPATH=tests $(BIN)/python benchmarks/$$program.py || exit; done
	PYTHONPATH=tests $(BIN)/python benchmarks/memory.py --traces

bench-kernels: .venv/.all  ## A GPU step's kernels and bytes, from a trace, and LoRA on experts beside PEFT
	for program in operations experts; do PYTHONPATH=tests $(BIN)/python benchmarks/$$program.py || exit; done

bench-controller: .venv/.all  ## The operator under 100, 1,000 and 10,000 runs, or as many as RUNS says
	PYTHONPATH=tests $(BIN)/python benchmarks/controller.py $(RUNS)

bench-login-node: .venv/.all  ## slurmtune list on a login node, with 200 runs or as many as RUNS says
	PYTHONPATH=tests $(BIN)/python benchmarks/login_node.py $(RUNS)

bench-sampling: .venv/.all  ## rft and distill beside TRL, in about 40 minutes
	for program in rft distill; do PYTHONPATH=tests $(BIN)/python benchmarks/$$program.py || exit; done

bench-harness: .venv/.all  ## Two lm-eval tasks beside lm-eval's own model class, on the Parquet file GSM8K
	PYTHONPATH=tests $(BIN)/python benchmarks/harness.py $(or $(GSM8K),$(error Name the rows: make bench-harness GSM8K=test.parquet))

bench-sweep: .venv/.all  ## What early stopping saves in a small real sweep
	PYTHONPATH=tests $(BIN)/python benchmarks/early_stopping.py

# These two install and download nothing: they use the packages that PYTHON has.
test-gpu:  ## The cases of doctor --train, and what else only a GPU shows
	$(OFFLINE) $(GPU_TESTS)

bench-gpu:  ## Training beside TRL, on random models of 8 billion parameters
	$(OFFLINE) benchmarks/training.py --shapes $(SHAPES) --seconds 480

wheels:  ## Gather in .wheels what a GPU machine with torch and no network lacks
	$(PYTHON) tests/offline/wheels.py .wheels --python $(GPU_PYTHON) --cuda $(GPU_CUDA) --machine $(GPU_MACHINE)

test-offline:  ## On that machine: the GPU tests, or those that K matches, for under 9 minutes
	GPU_TESTS_SECONDS=450 $(WITH_WHEELS) $(GPU_TESTS) -k '$(K)'

bench-offline:  ## On that machine: BENCHMARK, for under 9 minutes
	$(WITH_WHEELS) benchmarks/$(BENCHMARK)

image:  ## Build the operator's image with buildah, and start it as its Pod. TARGET=trainer builds the one for pyxis
	$(BUILDAH) bud --isolation chroot --target $(TARGET) --tag $(IMAGE) $(if $(BASE),--build-arg BASE=$(BASE)) $(BUILD_OPTIONS) .
	container=$$($(BUILDAH) from --pull-never $(IMAGE)) && trap "$(BUILDAH) rm $$container" EXIT && \
		$(BUILDAH) run --isolation chroot $$container -- $(START_$(TARGET))
ifeq ($(TARGET),operator)
	@export PYTHONPATH=tests BUILDAH='$(BUILDAH)'; \
	if $(PYTHON) -m localcluster check; then $(PYTHON) -m localcluster image --image $(IMAGE); \
	else echo "$(IMAGE) is built and loads, but was not started as a Pod. You can push it."; fi
endif

lint: .venv/.all
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

format: .venv/.all
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

crds: .venv/.operator  ## Write the CRDs and docs/reference.md from the models
	$(BIN)/python crds/generate.py

# torch's CUDA libraries are left out: they depend on which build of torch pip finds.
lock:  ## Update the lock files after a change to pyproject.toml. The second is the managed runtime's, and the third what benchmarks add
	$(LOCK) --extra operator --extra trainer --group dev --output-file requirements.lock
	$(LOCK) --extra trainer --constraint requirements.lock --output-file $(JOBS_LOCK)
	$(LOCK) --extra trainer --extra benchmarks --constraint requirements.lock --output-file $(BENCHMARKS_LOCK)
	sed -i.old -E -e '/^nvidia-ml-py/b' -e '/^(nvidia-|cuda-|triton)/d' requirements.lock $(JOBS_LOCK) $(BENCHMARKS_LOCK)
	{ head -2 $(JOBS_LOCK); grep -vxFf $(JOBS_LOCK) $(BENCHMARKS_LOCK); } > $(BENCHMARKS_LOCK).old
	mv $(BENCHMARKS_LOCK).old $(BENCHMARKS_LOCK)
	rm requirements.lock.old $(JOBS_LOCK).old

.venv/.operator: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "slurmtune needs Python 3.11 or later: set PYTHON")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --constraint requirements.lock --editable '.[operator]'
	@touch $@

.venv/.all: .venv/.operator $(BENCHMARKS_LOCK)
	$(PIP) --no-compile --requirement requirements.lock
	@# Only what the tests import: with scikit-learn and SciPy there, Transformers would import them in every process.
	$(PIP) --no-compile --no-deps --constraint $(BENCHMARKS_LOCK) lm-eval colorama lxml more-itertools portalocker sacrebleu tabulate
	@# On all cores, and not what is seldom imported: pip's own compiling takes longer than the rest of the install.
	@$(BIN)/python -m compileall -qq -j 0 -x '/(tests?|databricks|lm_eval/tasks/\w+|transformers/models/[b-z]\w*)/' .venv/lib || true
	@touch $@
