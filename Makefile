PYTHON ?= python3
BIN := .venv/bin
RUN := runs/quickstart
PROSE := runs/docstrings.txt
RECIPE := data.train=$(PROSE) data.vocab_size=2048 model.length=64 training.batch_size=32 optim.n_iters=2000

.PHONY: quickstart quick test check benchmark gpu install
.DELETE_ON_ERROR:

quickstart: install $(PROSE)
	@test ! -e $(RUN) || $(BIN)/python tools/move_aside.py $(RECIPE) work_dir=$(RUN)
	$(BIN)/python train.py $(RECIPE) work_dir=$(RUN)
	$(BIN)/python sample.py work_dir=$(RUN) sampler=entropy_bounded temperature=0.85
	$(BIN)/python eval.py work_dir=$(RUN) draws=4

$(PROSE): tools/docstrings.py | install
	$(BIN)/python tools/docstrings.py $@

quick: .venv/dev-installed
	$(BIN)/pytest -n 2 --dist worksteal tests/flow tests/model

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
