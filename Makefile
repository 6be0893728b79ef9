PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: run suite test test-slow lint

run: .venv/.installed
	$(BIN)/python -m esper.run slots=three reward=contribution

suite: .venv/.installed
	$(BIN)/python -m esper.suite

test: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/.installed-dev
	$(PYTEST) -m slow --dist load

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# timm comes without torchvision, which does not import beside a CPU build of torch and which the tests do not need.
.venv/.installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[dev,dashboard,joblib,onnx,optuna,ray,submitit]"
	$(INSTALL) --no-deps timm
	touch $@ .venv/.installed
