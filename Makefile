PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

export PULUMI_SKIP_UPDATE_CHECK := true
export AWS_EC2_METADATA_DISABLED := true

.PHONY: demo test quick lint bench setup venv

demo: setup
	$(BIN)/dynorig run b200 --sandbox

test: export PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION := true
test: setup lint
	$(PYTEST) $(ARGS)

quick: lint
	$(PYTEST) -m 'not slow' $(ARGS)

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m bench $(ARGS)

setup: venv
	@$(BIN)/python -m dynorig.sandbox.support
	@$(BIN)/dynorig sandbox setup

venv: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("dynorig needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --compile-bytecode --editable '.[dev]'
	@$(BIN)/python -m compileall -q infra/dynorig components perf
	@touch $@
