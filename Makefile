# Needs only Python 3.11+ and make: uv is installed into .tools, and builds .venv from uv.lock.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin

.PHONY: run test lint notebooks notebooks-colab results pod

run: .venv/.synced
	$(BIN)/statelab run ncr $(ARGS)

test: .venv/.torch
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

lint: .venv/.synced
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

results: .venv/.synced
	$(BIN)/python -m benchmarks.results $(ARGS)

pod: .venv/.synced
	$(BIN)/python -m benchmarks.pod $(ARGS)

# Executes copies of the notebooks, beside no earlier runs, and leaves them there with their outputs.
EXECUTE = rm -rf .notebook_cache && cp -r notebooks .notebook_cache && rm -rf .notebook_cache/runs \
	&& $(1)/jupyter-execute --inplace .notebook_cache/*.ipynb

notebooks: .venv/.synced
	$(call EXECUTE,$(BIN))

# Colab's versions, without statelab: the first notebook's install cell must add it, and keep JAX.
COLAB := jax==0.7.2 flax==0.11.2
COLAB_PYTHON = $$(PYENV_VERSION=3.13 python3.13 -c 'import sys; print(sys.executable)' || echo 3.13)
notebooks-colab: | $(UV)
	$(UV) venv --quiet --clear --no-project --python "$(COLAB_PYTHON)" .colab
	$(UV) pip install --quiet --no-config --python .colab $(COLAB) ipykernel nbclient pip
	$(call EXECUTE,.colab/bin)
	.colab/bin/pip install --quiet --no-index $(COLAB)

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet "uv>=0.14,<1"

# The interpreter goes by its full path, because uv cannot see through pyenv's shims.
.venv/.synced: pyproject.toml uv.lock | $(UV)
	$(UV) sync --locked --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')"
	touch $@

# PyTorch is not in the lock: pip takes whichever build it is set up to find on this machine.
.venv/.torch: .venv/.synced
	.tools/bin/pip --python $(BIN)/python install --quiet torch==2.13.0
	touch $@
