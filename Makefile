# Needs only Python 3.11+ and make: uv is installed into .tools, and builds .venv from uv.lock.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin

.PHONY: run test lint

run: .venv/.synced
	$(BIN)/statelab run ncr $(ARGS)

test: .venv/.torch
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

lint: .venv/.synced
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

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
