PYTHON ?= python3
BIN := .venv/bin
VENV := .venv/.installed

IMAGE ?= cpuwarden
IMAGE_BUILDER ?= $(shell command -v buildah || command -v podman || command -v docker)
IMAGE_OPTIONS ?=

JOBS ?= 2
BENCHMARKS ?= admission placement kubelet plan scale agent scheduler cluster_status workloads exclusivity faults logs

.PHONY: run test check lab lab-full cluster-test bench soak image deploy

run: $(VENV)
	$(BIN)/python examples/demo.py

test: $(VENV)
	$(BIN)/pytest -q -o faulthandler_timeout=300 -o faulthandler_exit_on_timeout=true

check: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: $(VENV)
	$(BIN)/python -m lab --jobs $(JOBS)

lab-full: $(VENV)
	$(BIN)/python -m lab --jobs $(JOBS) --full

cluster-test: $(VENV)
	$(BIN)/python -m tests.cluster -q

bench: $(VENV)
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

soak: $(VENV)
	$(BIN)/python -m tests.soak
	$(BIN)/python -m lab --jobs $(JOBS) tests/lab/test_*soak.py

image:
	$(if $(IMAGE_BUILDER),,$(error install buildah, podman or docker to build the image))
	$(IMAGE_BUILDER) build $(IMAGE_OPTIONS) --file deploy/Containerfile --tag $(IMAGE) .

deploy: $(VENV)
	$(BIN)/python -m charts.render

$(VENV): requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements.txt
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --no-build-isolation -e .
	$(BIN)/python -m compileall -q src
	touch $@
