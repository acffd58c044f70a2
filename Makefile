PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-oldest lint docs benchmark benchmark-setup

demo: $(VENV)/.package
	$(BIN)/priorwise demo

test: $(VENV)/.tools
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2

# The tests, with each dependency of the package and of its users' extras at its lower bound.
test-oldest:
	$(PYTHON) -m venv --clear $(VENV)-oldest
	$(PYTHON) tests/oldest.py > $(VENV)-oldest/constraints.txt
	$(VENV)-oldest/bin/python -m pip install --quiet --constraint $(VENV)-oldest/constraints.txt --editable '.[dev]'
	$(VENV)-oldest/bin/priorwise fit --help > /dev/null
	OMP_NUM_THREADS=1 $(VENV)-oldest/bin/python -m pytest -q -n 2

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Open build/site/docs/index.html. The pages link to the scripts that are copied beside them.
docs: $(VENV)/.tools
	$(BIN)/zensical build --clean --strict
	cp -R benchmarks examples experiments build/site/

benchmark: benchmark-setup
	$(BIN)/python benchmarks/compare.py $(if $(DATA),--data $(DATA))

# bayesian-torch asks for torchvision and TensorBoard, which its layers do not use.
benchmark-setup: $(VENV)/.package
	$(INSTALL) --editable '.[benchmark]'
	$(INSTALL) --no-deps bayesian-torch

$(VENV)/.package: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.tools: $(VENV)/.package
	$(INSTALL) --editable '.[dev]'
	touch $@
