PYTHON ?= python3
BIN ?= .venv/bin
WORKERS ?= 8
LOWEST_PYTHON ?= python3.11
LOWEST := build/lowest
ENGINES := build/engines
# One thread for each of the two workers and their children: idle threads of NumPy and PyTorch spin on the other's core.
ONE_THREAD := OMP_NUM_THREADS=1

# pip is told not to compile, so Python must be free to cache the few modules that get imported.
unexport PYTHONDONTWRITEBYTECODE

# What a target waits for. With `BIN=FOLDER ENV=`, it runs in an environment of your own.
ENV = .venv/$(1).installed

.PHONY: demo lint quick test test-gpu test-lowest test-serving compile speed

demo: $(call ENV,examples)
	$(BIN)/python examples/generate.py --compare --output outputs/demo.mp4

lint: $(call ENV,test)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests that need no compiler, interpreter, subprocess or long run.
quick: lint
	CUDA_VISIBLE_DEVICES= HIP_VISIBLE_DEVICES= $(ONE_THREAD) $(BIN)/pytest -n 2 -m "not slow"

test: lint
	$(ONE_THREAD) $(BIN)/pytest -n 2

# Every test that a GPU changes. Most of its time is compiling, so it takes many workers.
test-gpu: $(call ENV,test)
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch finds no GPU')"
	$(ONE_THREAD) $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal -m "not no_gpu" $(TESTS)

# The tests in a fresh environment, with Python and every dependency at the lowest version that is allowed.
# Of two bounds on one package, the later one counts.
test-lowest:
	$(LOWEST_PYTHON) -m venv --clear $(LOWEST)
	sed -n 's/^ *"\(.*\)>=\(.*\)",$$/\1 \2/p' pyproject.toml \
		| awk '{ at[$$1] = $$2 } END { for (name in at) print name "==" at[name] }' > $(LOWEST)/versions.txt
	sed -n 's/^LOWEST.*"torch": "\([0-9.]*\)".*/torch==\1/p' vidattn/core/versions.py >> $(LOWEST)/versions.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/versions.txt --editable ".[test]"
	$(ONE_THREAD) $(LOWEST)/bin/pytest -n 2 $(TESTS)

# Tiny models in the serving engines' real code, on the CPU. LIGHTX2V=FOLDER names a checkout of that engine.
test-serving: $(call ENV,test) $(ENGINES)/installed
	ENGINE_PYTHON=$(ENGINES)/bin/python LIGHTX2V=$(abspath $(LIGHTX2V)) $(ONE_THREAD) \
		$(BIN)/pytest -sv tests/serving/engines/check_*.py $(TESTS)

# SGLang pins a PyTorch and many CUDA kernels. This borrows the tests' PyTorch, and adds only what a CPU imports.
$(ENGINES)/installed: tests/serving/engines/requirements.txt pyproject.toml | $(call ENV,test)
	$(BIN)/python -m venv --clear $(ENGINES)
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" \
		> "$$($(ENGINES)/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	$(ENGINES)/bin/pip install --quiet --no-compile --no-deps --requirement $< --editable .
	touch $@

compile: $(call ENV,test)
	$(BIN)/python -m tests.cross_compile

speed: $(call ENV,benchmarks)
	$(BIN)/python -m benchmarks.refresh $(BENCHMARKS)

.venv/%.installed: pyproject.toml
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile --editable ".[$*]"
	touch $@
