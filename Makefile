PYTHON ?= python3
RUN := .venv/bin/python -m

.PHONY: demo test lint setup

demo: setup
	$(RUN) edge_rec demo

test: lint
	$(RUN) pytest

lint: setup
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	.venv/bin/python .venv/bin/lint-imports

setup:
	@PYTHON="$(PYTHON)" sh scripts/setup.sh
