PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-install lint

demo: $(VENV)/.installed
	$(BIN)/curvediff demo

# Many tests wait for other programs, so three workers keep two cores busy.
test: $(VENV)/.installed-test
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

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
