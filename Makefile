PYTHON ?= python3
BIN := .venv/bin
LOWEST_PYTHON ?= python3.11
LOWEST := build/lowest

.PHONY: demo test test-lowest compile

demo: .venv/examples.installed
	$(BIN)/python examples/generate.py --compare --output outputs/demo.mp4

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2

# The tests in a fresh environment, with Python and every dependency at the lowest version that pyproject.toml allows.
test-lowest:
	$(LOWEST_PYTHON) -m venv --clear $(LOWEST)
	sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\(.*\)",$$/\1==\2/p' pyproject.toml > $(LOWEST)/versions.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/versions.txt --editable ".[test]"
	$(LOWEST)/bin/pytest -n 2 $(TESTS)

compile: .venv/test.installed
	$(BIN)/python -m tests.cross_compile

.venv/%.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
