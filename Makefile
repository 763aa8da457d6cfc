PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
# The jobs under test spend much of their time waiting, so three at once suit even two cores.
PYTEST := $(BIN)/pytest -n 3 --dist worksteal
BENCHMARKS := overhead footprint drills soak restarts guard scale inspection logs doctor
CLUSTER_PACKAGES := slurm-wlm munge iproute2 openmpi-bin

.PHONY: demo test test-drills test-cluster test-cuda-files lint pythons cluster-packages cuda-files bench

demo: .venv/ready
	$(BIN)/trainmedic demo

test: .venv/ready pythons
	$(PYTEST)

test-drills: .venv/ready
	$(PYTEST) -m drills

test-cluster: .venv/ready cluster-packages
	TORCH='$(TORCH)' $(BIN)/python tests/installs.py
	$(PYTEST) -m cluster

test-cuda-files: cuda-files
	$(PYTEST) -m cuda_files

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(BENCHMARKS:%=bench-%)

bench-doctor: cuda-files

bench-%: .venv/ready
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python benchmarks/$*.py

pythons: .venv/ready
	$(BIN)/python tests/pythons.py

cuda-files: .venv/ready
	$(BIN)/python tests/cuda_files.py

# Without root, or without apt, the tests that need these are skipped.
cluster-packages:
	@if [ "$$(id -u)" = 0 ] && type apt-get >/dev/null 2>&1 && ! dpkg -s $(CLUSTER_PACKAGES) >/dev/null 2>&1; then \
		apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(CLUSTER_PACKAGES); \
	fi

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@
