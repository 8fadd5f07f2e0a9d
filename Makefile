PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
# pip compiles nothing here, so Python must keep what it compiles: else each launched process starts 3 times slower.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test stress bench

demo: .venv/.ready  ## Train a tiny BART on text that comes with Python.
	rm -rf out/demo
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		recipes/bart.py --output_dir out/demo

test: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist loadgroup

stress: .venv/.ready  ## Kill runs 50 times, and compare them with runs that were left alone.
	HF_PRETRAIN_KILLS=50 $(BIN)/pytest -s tests/recipes/test_kills.py

bench: .venv/.ready  ## make bench TEXT=corpus.jsonl
	$(BIN)/python -m benchmarks $(or $(TEXT),$(error Name a text file: make bench TEXT=corpus.jsonl)) $(ARGS)

.venv/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile $(TORCH) --editable '.[dev]'
	touch $@
