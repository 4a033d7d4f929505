PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test compile

demo: .venv/examples.installed
	$(BIN)/python examples/generate.py --compare --output outputs/demo.mp4

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2

compile: .venv/test.installed
	$(BIN)/python -m tests.cross_compile

.venv/%.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
