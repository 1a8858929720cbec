PYTHON ?= python3
RUN := .venv/bin/python -m

.PHONY: demo test lint arm installs setup

demo: setup
	$(RUN) edge_rec demo

test: lint
	$(RUN) pytest

lint: setup
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	.venv/bin/python .venv/bin/lint-imports

arm: setup
	sh scripts/arm.sh
	.venv/bin/python benchmarks/arm_check.py

installs:
	PYTHON="$(PYTHON)" sh scripts/check_installs.sh

setup:
	@PYTHON="$(PYTHON)" sh scripts/setup.sh
