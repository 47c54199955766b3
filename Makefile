PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: setup demo test test-long lint format stubs

setup: $(READY)

# The stub generator is kept apart and old, because stubs need a runtime as new as their generator.
# TorchRec would bring FBGEMM's CUDA build, so requirements-dev.txt names its needs one by one.
$(READY): pyproject.toml requirements-dev.txt constraints-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints-dev.txt -r requirements-dev.txt -e '.[train,lightning]'
	$(BIN)/pip install --quiet -c constraints-dev.txt --no-deps torchrec tensordict
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/protoc grpcio-tools==1.66.2
	touch $@

demo: $(READY)
	$(BIN)/shardwell train

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-long: $(READY)
	$(BIN)/pytest -m long

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	VENV=$(VENV) scripts/stubs --check

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

stubs: $(READY)
	VENV=$(VENV) scripts/stubs
