PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export UV_COMPILE_BYTECODE ?= 1

.PHONY: demo test lint pytest install

demo: $(VENV)/train.installed
	$(BIN)/thinrank demo

test: lint pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

install: $(VENV)/dev.installed

# The stem names the extra to install. Both include `train`, so `make demo` after `make test`
# installs nothing: an upgrade of `train` alone would ignore the version limits of Dask.
# uv downloads and unpacks PyTorch's 3 GB in parallel. It ignores pip's settings, such as a mirror,
# so pip is the fallback.
$(VENV)/%.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade uv
	$(BIN)/uv pip install --quiet --python $(VENV) --upgrade --editable ".[$*]" || \
		$(BIN)/pip install --quiet --upgrade --upgrade-strategy eager --editable ".[$*]"
	touch $@ $(VENV)/train.installed
