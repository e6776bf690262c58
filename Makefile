# Needs only Python and make: uv is installed into .tools, and builds .venv from uv.lock.
UV := .tools/bin/uv
BIN := .venv/bin
# A version's full path, because uv cannot see through pyenv's shims. uv fetches one that is missing.
interpreter = "$$(PYENV_VERSION=$(1) python$(1) -c 'import sys; print(sys.executable)' 2>/dev/null || echo $(1))"
PYTHON ?= $(call interpreter,$(shell cat .python-version))

.PHONY: run test test-slow lint notebooks notebooks-colab results pod

run: .venv/.synced
	$(BIN)/statelab run ncr $(ARGS)

test: .venv/.torch
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow" $(ARGS)

test-slow: .venv/.torch
	$(BIN)/pytest -n 2 --dist loadgroup -m slow $(ARGS)

lint: .venv/.synced
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

results: .venv/.synced
	$(BIN)/python -m benchmarks.results $(ARGS)

pod: .venv/.synced
	$(BIN)/python -m benchmarks.pod $(ARGS)

NOTEBOOKS ?= *
# Executes copies of the notebooks, beside no earlier runs, and leaves them there with their outputs.
EXECUTE = rm -rf .notebook_cache && cp -r notebooks .notebook_cache && rm -rf .notebook_cache/runs \
	&& $(1)/jupyter-execute --inplace .notebook_cache/$(NOTEBOOKS).ipynb

notebooks: .venv/.synced
	$(call EXECUTE,$(BIN))

# Colab's versions, without statelab: the first notebook's install cell must add it, and keep JAX.
COLAB := jax==0.7.2 flax==0.11.2
notebooks-colab: | $(UV)
	$(UV) venv --quiet --clear --no-project --python $(call interpreter,3.13) .colab
	$(UV) pip install --quiet --no-config --python .colab $(COLAB) ipykernel nbclient pip
	$(call EXECUTE,.colab/bin)
	.colab/bin/pip install --quiet --no-index $(COLAB)

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet "uv>=0.14,<1"

.venv/.synced: pyproject.toml uv.lock .python-version | $(UV)
	$(UV) sync --locked --python $(PYTHON)
	touch $@

# PyTorch is not in the lock: pip takes whichever build it is set up to find on this machine.
.venv/.torch: .venv/.synced
	.tools/bin/pip --python $(BIN)/python install --quiet torch==2.16.0
	touch $@
