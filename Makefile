PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Many tests wait for other programs, so three workers keep two cores busy.
PYTEST = $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-all test-install lint

demo: $(VENV)/.installed
	$(BIN)/curvediff demo

test: $(VENV)/.installed-test
	$(PYTEST) -m 'not slow and not installs'

test-slow: $(VENV)/.installed-test-slow
	$(PYTEST) -m 'slow and not installs'

test-all: test test-slow

test-install: $(VENV)/.installed-packaging
	$(BIN)/pytest -n 2 -m installs tests/test_install.py

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@

.PRECIOUS: $(VENV)/.installed-%
