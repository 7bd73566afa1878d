PYTHON ?= python3
BIN := .venv/bin
RUN := runs/quickstart

.PHONY: quickstart test check benchmark gpu install

quickstart: install
	$(BIN)/python train.py work_dir=$(RUN)
	$(BIN)/python sample.py work_dir=$(RUN)
	$(BIN)/python eval.py work_dir=$(RUN) draws=4

test: .venv/dev-installed
	$(BIN)/pytest -n 2 --dist worksteal

check: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/dev-installed
	$(BIN)/python benchmarks/speed.py
ifdef TEXT
	$(BIN)/python benchmarks/learning.py "$(TEXT)"
	$(BIN)/python benchmarks/blocks.py "$(TEXT)"
endif

gpu:
	$(PYTHON) benchmarks/gpu.py

install: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -c "import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14) and 'jumpflow needs Python 3.11 to 3.13: try make PYTHON=python3.12')"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt -e .
	touch $@

.venv/dev-installed: .venv/installed requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@
