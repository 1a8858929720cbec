RUN := .venv/bin/python -m
# Only Linux can pin each test process to its own cores. In file order, the slow walks start early.
PARALLEL := $(if $(filter Linux,$(shell uname)),--numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder)

SETUP := PYTHON="$(PYTHON)" sh scripts/setup.sh

.PHONY: demo device test lint arm installs setup

demo:
	@$(SETUP) build
	$(RUN) edge_rec demo

device:
	@$(SETUP) serve

# The tests start hundreds of processes, and some machines set PYTHONDONTWRITEBYTECODE.
test: lint
	$(RUN) compileall -q edge_rec
	$(RUN) pytest $(PARALLEL)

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
	@$(SETUP) dev
