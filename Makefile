PYTHON ?= python3
BIN := .venv/bin
LOWEST_PYTHON ?= python3.11
LOWEST := build/lowest
# One thread for each of the two workers and their children: idle threads of NumPy and PyTorch spin on the other's core.
ONE_THREAD := OMP_NUM_THREADS=1

# pip is told not to compile, so Python must be free to cache the few modules that get imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lowest compile

demo: .venv/examples.installed
	$(BIN)/python examples/generate.py --compare --output outputs/demo.mp4

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(ONE_THREAD) $(BIN)/pytest -n 2

# The tests in a fresh environment, with Python and every dependency at the lowest version that pyproject.toml allows.
test-lowest:
	$(LOWEST_PYTHON) -m venv --clear $(LOWEST)
	sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\(.*\)",$$/\1==\2/p' pyproject.toml > $(LOWEST)/versions.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/versions.txt --editable ".[test]"
	$(ONE_THREAD) $(LOWEST)/bin/pytest -n 2 $(TESTS)

compile: .venv/test.installed
	$(BIN)/python -m tests.cross_compile

.venv/%.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@
