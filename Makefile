# Every target makes or updates the environment that it needs. ARGS goes to the command.
PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(VENV)/bin
# The processes that share the tests out, file by file. With 0 they run in pytest's own.
JOBS ?= auto
PYTEST = $(BIN)/pytest --no-fold-skipped --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile
FAST_TESTS = $(addprefix tests/,baton/scheduler baton/cache baton/worker baton/transfer/test_agent.py \
	baton/kernels/test_reference.py router/api router/routing router/sessions test_docs.py)
NEWEST_FLASHINFER = $(abspath $(VENV))/newest-flashinfer
EXTRAS := $(shell nvidia-smi -L >/dev/null 2>&1 && echo '[cuda]')

ENGINE ?= $(notdir $(firstword $(shell command -v docker; command -v podman; command -v buildah) docker))
IMAGES ?= router worker-cpu worker-cuda
TAG ?= $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
IMAGE = $(if $(REGISTRY),$(REGISTRY:/=)/)baton-$$each:$(TAG)

.PHONY: help serve bench images push test-fast test test-full test-flashinfer chaos clients gpu-check gpu-rehearse lint stubs docs dashboards lock

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1:/p' Makefile | awk -F: '{printf "make %-16s %s\n", $$1, $$2}'

serve: $(VENV)/.runtime ## Serve MODEL with a router, a prefill worker and a decode worker
	exec $(BIN)/baton serve --model-path "$(MODEL)" $(ARGS)

bench: $(VENV)/.runtime ## Load-test the server that `make serve` started
	$(BIN)/baton bench $(ARGS)

images: ## Build and tag the IMAGES for REGISTRY, with docker, podman or buildah (ENGINE)
	@set -ex; for each in $(IMAGES); do \
		$(ENGINE) build --file docker/$$each.Dockerfile --tag $(IMAGE) $(ARGS) .; done

push: ## Push the IMAGES to REGISTRY
	$(if $(REGISTRY),,$(error Name a registry, as for `make images`: make push REGISTRY=HOST/PATH))
	@set -ex; for each in $(IMAGES); do $(ENGINE) push $(ARGS) $(IMAGE); done

test-fast: $(VENV)/.dev ## Run the core's tests, which start no cluster and compile no kernel
	$(PYTEST) -m "not full" $(FAST_TESTS) $(ARGS)

test: $(VENV)/.dev ## Run all tests but the long cases, and name any that are skipped
	$(PYTEST) -m "not full" $(ARGS)

test-full: $(VENV)/.dev ## Run all tests, or with SHARD=i/n the i-th of n parts of the long cases
	$(PYTEST) $(if $(SHARD),-m full --shard $(SHARD)) $(ARGS)

test-flashinfer: $(VENV)/.dev ## Run FlashInfer's tests with its newest allowed release, beside the locked one
	$(BIN)/uv pip install --python $(BIN)/python --target $(NEWEST_FLASHINFER) --no-deps --upgrade \
		"$$(grep -o 'flashinfer-python>=[^;"]*' pyproject.toml)"
	PYTHONPATH=$(NEWEST_FLASHINFER)$${PYTHONPATH:+:$$PYTHONPATH} \
		$(PYTEST) -m "flashinfer and not full" tests/baton/kernels/cuda $(ARGS)

chaos: $(VENV)/.dev ## Kill, freeze, cut off and drain real workers under 500 streams (SEED=n)
	CHAOS_SEED=$(SEED) $(BIN)/pytest tests/e2e/test_chaos.py --capture=no $(ARGS)

clients: $(VENV)/.dev ## Run agent frameworks, evaluators and benchmark clients against a real server, offline
	$(BIN)/python scripts/clients.py $(ARGS)

gpu-check: $(VENV)/.dev ## Run the GPU tests and benchmarks (ARGS names parts; --list shows them)
	$(BIN)/python scripts/gpu_check.py $(ARGS)

gpu-rehearse: $(VENV)/.dev ## Run the GPU check's code on the CPU, at tiny sizes
	$(BIN)/python scripts/gpu_check.py --rehearse $(ARGS)

lint: $(VENV)/.dev ## Check style, types, imports and generated files
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python scripts/stubs.py --check
	$(BIN)/python scripts/settings_page.py --check
	$(BIN)/python scripts/chart_schema.py --check
	$(BIN)/python scripts/dashboards.py --check

stubs: $(VENV)/.dev ## Generate the gRPC stubs
	$(BIN)/python scripts/stubs.py

docs: $(VENV)/.dev ## Generate the settings page and the chart's schema
	$(BIN)/python scripts/settings_page.py
	$(BIN)/python scripts/chart_schema.py

dashboards: $(VENV)/.dev ## Generate the Grafana dashboards
	$(BIN)/python scripts/dashboards.py

# CUDA's libraries are left out: each CUDA build of torch asks for its own.
lock: | $(BIN)/uv ## Update requirements.lock from pyproject.toml (ARGS=--upgrade for newer versions)
	$(BIN)/uv pip compile pyproject.toml --extra cuda --group dev --group flashinfer \
		--universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock $(ARGS)
	grep -Ev '^(nvidia-|cuda-|nccl)' requirements.lock > $(VENV)/requirements.lock
	mv $(VENV)/requirements.lock requirements.lock

$(VENV)/.runtime: pyproject.toml requirements.lock
	$(PYTHON) scripts/environment.py $(VENV) --editable ".$(EXTRAS)"
	@touch $@

$(VENV)/.dev: pyproject.toml requirements.lock
	$(PYTHON) scripts/environment.py $(VENV) --editable ".$(EXTRAS)" --group dev
	$(PYTHON) scripts/environment.py $(VENV) --no-deps --group flashinfer --group test-data
	@touch $@ $(VENV)/.runtime

$(BIN)/uv:
	$(PYTHON) scripts/environment.py $(VENV) uv
