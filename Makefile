PYTHON ?= python3
MODEL ?= local:HuggingFaceTB/SmolLM2-1.7B-Instruct
ALERT ?= 502
BIN := .venv/bin

.PHONY: demo investigate test test-models lint bench

demo: .venv/with-$(if $(filter local:%,$(MODEL)),local,core)
	$(BIN)/reinlog run examples/incident/agent.toml --model '$(MODEL)' < examples/incident/alert.txt

investigate: .venv/with-core
	examples/incident/stage.sh $(BIN)/reinlog run examples/incident/investigator.toml < examples/incident/alerts/$(ALERT).txt

test: .venv/with-dev
	$(BIN)/pytest -q -n auto

# Real models on this machine: a 3.4 GB download, 6 GB of memory and several minutes.
test-models: .venv/with-dev .venv/with-local .venv/with-llama
	$(BIN)/pytest -m slow

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/with-dev
	$(BIN)/python bench/bill.py
	$(BIN)/python bench/tools.py
	$(BIN)/python bench/insight.py
	$(BIN)/python bench/recall.py
	$(BIN)/python bench/memory.py
	$(BIN)/python bench/documents.py
	$(BIN)/python bench/plans.py
	$(BIN)/python bench/scale.py
	$(BIN)/python bench/server.py
	$(BIN)/python bench/routes.py
	$(BIN)/python bench/stores.py
	$(BIN)/python bench/run.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("reinlog needs Python 3.11 or newer. Try: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.$(if $(filter core,$*),,[$*])'
	@touch $@
