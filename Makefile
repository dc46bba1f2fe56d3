PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install -q

# `$(WITH)test` stands for the environment with the extra `test`, and so for each extra.
WITH := $(VENV)/.with-

.PHONY: demo bench test test-quick lint docs install references newest-jax constraints
.NOTPARALLEL:

demo: $(WITH)examples
	$(BIN)/python examples/train_digits.py

bench: $(WITH)gpt2
	$(BIN)/python -m benchmarks

# The tests' programs are tiny, so optimising their machine code takes longer than it saves, and
# the threads of NumPy and PyTorch would only spin.
test test-quick: export JAX_DISABLE_MOST_OPTIMIZATIONS ?= 1
test test-quick: export OMP_NUM_THREADS ?= 1
PYTEST := $(BIN)/python -m pytest -q -ra -n auto --maxprocesses 8 --dist loadgroup

# Many tests start a process, which should find bytecode even if Python is told not to write any.
test: $(WITH)test
	$(BIN)/python -m compileall -q xljax xljax_launcher compat
	$(PYTEST)

test-quick: $(WITH)test
	$(PYTEST) tests/ir tests/test_errors.py tests/test_warnings.py tests/test_public_api.py \
	    tests/ops/test_control_flow.py tests/ops/test_op_errors.py tests/compat/test_popxl.py \
	    tests/runtime/test_weights.py tests/runtime/test_streams_in_runs.py \
	    tests/transforms/test_autodiff.py tests/transforms/test_patterns.py \
	    tests/transforms/test_pipeline.py

lint: $(WITH)lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(WITH)docs
	$(BIN)/mkdocs build --strict

install: $(WITH)dev

# What some tests compare with or run beside, if it is installed. PyTorch can take gigabytes.
references: $(WITH)references $(WITH)addons

# Leave the pins for the newest JAX. It goes in last, so that no library's bound holds it back.
newest-jax: $(WITH)test
	$(PIP) --upgrade chex equinox flax optax
	$(PIP) --upgrade jax jaxlib
	$(BIN)/python -c "import jax; print('JAX', jax.__version__)"

# Pin the newest versions that constraints.in allows, for each Python. This needs uv.
constraints:
	uv pip compile -q --universal --python-version 3.11 --all-extras --upgrade --no-annotate \
	    --custom-compile-command "make constraints" -o constraints.txt pyproject.toml constraints.in

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("xljax needs Python 3.11 or newer. Name one, as in: make demo PYTHON=python3.13")'
	$(PYTHON) -m venv $(VENV)

# An isolated build would ignore the constraints, so the build backend is installed first.
# cppimport has no wheel, and needs the isolated build to find its own version.
# Compiling all modules ahead would take half of the demo's time, but pays where many processes start.
$(WITH)%: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --no-compile -c constraints.txt hatchling editables $(if $(filter addons,$*),cppimport)
	$(PIP) --no-compile -c constraints.txt --no-build-isolation -e ".[$*]"
	test $* = examples || $(BIN)/python -W ignore -m compileall -qq -j 0 $(VENV)/lib || true
	touch $@
