PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# Real components that `make` installs, and that a user's own copy on PATH overrides.
export PATH := $(PATH):$(CURDIR)/.tools/llamacpp/bin

.PHONY: setup llamacpp prometheus chromium demo demo-real test test-long lint format lock

setup: $(READY)

$(READY): pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Backstay needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement requirements.lock
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --editable .
	@touch $@

demo: $(READY)
	$(BIN)/backstay demo

demo-real: $(READY) llamacpp
	$(BIN)/backstay demo --engine llamacpp

llamacpp:
	@if [ -n "$$BACKSTAY_LLAMA_SERVER" ] || command -v llama-server >/dev/null; then :; \
	elif command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/llamacpp" \
			--override-channels --channel conda-forge 'llama.cpp=9222=cpu*'; \
	else \
		echo "Put llama.cpp's llama-server on PATH, or install micromamba and run this again." >&2; \
		exit 2; \
	fi

prometheus:
	@bash .ci/install-prometheus

chromium:
	@bash .ci/install-chromium

test: $(READY)
	$(BIN)/pytest

test-long: $(READY)
	$(BIN)/pytest -m long

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

lock:
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group dev pyproject.toml --output-file requirements.lock
