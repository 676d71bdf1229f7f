PYTHON ?= python3
BIN := .venv/bin
VENV := .venv/.installed

.PHONY: run test check

run: $(VENV)
	$(BIN)/python examples/demo.py

test: $(VENV)
	$(BIN)/pytest -q

check: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV): requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements.txt
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --no-build-isolation -e .
	touch $@
