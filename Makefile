PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
CUDA_TORCH := torch==2.14.1
ON_MOCK := .venv-cuda/bin/python -m tests.mock_gpu.driver
# Runs a command where loopback is the only network, with SeaweedFS on its path.
OFFLINE := PATH="$(CURDIR)/.venv/seaweedfs/bin:$$PATH" unshare --map-root-user --net --mount sh -c 'ip link set lo up && exec "$$@"' --
PYTEST_ON_TWO := $(BIN)/pytest -n 2 --dist worksteal --durations 10
LONG_TESTS := $(addprefix tests/,hub launched test_releases.py recipes/test_kills.py recipes/test_continued.py data/prepare/test_large_jobs.py)
GPU_TESTS := tests/loss tests/training tests/launched tests/cluster/test_fused_loss.py
# pip compiles nothing here, so Python must keep what it compiles: else each launched process starts 3 times slower.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint warm cluster matrix long slow streaming spot published mock-gpu gpu stress faults kills \
	bench bench-streaming roofline lora-memory docs

demo: .venv/.ready  ## Train a tiny BART on text that comes with Python.
	rm -rf out/demo
	$(BIN)/python -m hf_pretrain.recipes.bart --output_dir out/demo

test: .venv/.ready
	$(MAKE) --jobs 2 --output-sync lint warm
	$(PYTEST_ON_TWO) $(addprefix --ignore tests/,cluster streaming spot mock_gpu published) $(addprefix --ignore ,$(LONG_TESTS))

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# In a new clone, each of pytest's workers would compile the same bytecode and kernels.
warm: .venv/.ready
	$(BIN)/python -m tests.cluster.warm

cluster: .venv/.cluster-ready  ## Every recipe under FSDP2, BART under every back end, two machines, and SLURM.
	$(PYTEST_ON_TWO) -m "not gpu and not all_pairs and not slow" tests/cluster

matrix: .venv/.cluster-ready  ## Every recipe under every back end.
	$(PYTEST_ON_TWO) -k "trains_evaluates_saves or all_pairs" tests/cluster

long: .venv/.ready  ## The Hub, several processes, continued pre-training, and the runs of earlier releases.
	$(BIN)/pytest --durations 5 -m "not gpu and not slow" $(LONG_TESTS)

slow: .venv/.published-ready .venv-cuda/.ready  ## The few tests that take about a minute each.
	PATH="$(CURDIR)/.venv/llama.cpp/bin:$$PATH" $(PYTEST_ON_TWO) -m "slow and not mock_gpu" tests/hub tests/cluster tests/published
	$(ON_MOCK) -m pytest -m slow tests/mock_gpu

streaming: .venv/.s3-ready  ## Streamed runs, against SeaweedFS and a stand-in Hub, in a network of their own.
	$(OFFLINE) $(BIN)/pytest --durations 5 tests/streaming

spot: .venv/.s3-ready .venv/.cluster-ready  ## Runs on machines that vanish, against SeaweedFS, with a fault of each kind.
	$(OFFLINE) $(BIN)/pytest --durations 5 tests/spot

published: .venv/.published-ready  ## Many architectures, QLoRA, TRL, and exports under llama.cpp.
	PATH="$(CURDIR)/.venv/llama.cpp/bin:$$PATH" $(PYTEST_ON_TWO) -m "not slow" tests/published

# On the mock driver: make gpu RUN=".venv-cuda/bin/python -m tests.mock_gpu.driver"
gpu: RUN = $(BIN)/python
gpu: .venv/.ready  ## The tests that need a card, the plan beside a measured run, and the step benchmark. No network.
	$(RUN) -c "import sys, torch; torch.cuda.is_available() or sys.exit('make gpu needs a CUDA device.')"
	status=0; export HF_HUB_OFFLINE=1; \
	timeout 900 $(RUN) -m pytest -m gpu $(GPU_TESTS) || status=1; \
	$(RUN) -m benchmarks.plan || status=1; \
	$(RUN) -m benchmarks.gpu $(ARGS) && exit $$status

mock-gpu: .venv-cuda/.ready  ## The CUDA build of torch on a mock driver: every recipe, the GPU tests and the plan.
	HF_PRETRAIN_NO_SKIPS=1 $(ON_MOCK) -m pytest -n 2 --dist loadfile --durations 10 \
		-m "(mock_gpu or gpu and not gpu(count=2)) and not slow" tests/mock_gpu $(GPU_TESTS)

stress: .venv/.s3-ready  ## 100 faults of spot machines, and 50 kills. Each run must end as one that was left alone.
	$(MAKE) --jobs 2 --output-sync faults kills

faults: .venv/.s3-ready
	HF_PRETRAIN_FAULTS=100 $(OFFLINE) $(BIN)/pytest -s tests/spot/test_faults.py

kills: .venv/.ready
	HF_PRETRAIN_KILLS=50 nice $(BIN)/pytest -s tests/recipes/test_kills.py

bench: .venv/.ready  ## make bench TEXT=corpus.jsonl
	$(BIN)/python -m benchmarks $(or $(TEXT),$(error Name a text file: make bench TEXT=corpus.jsonl)) $(ARGS)

bench-streaming: .venv/.s3-ready  ## Time to step 1, on a disk and on S3: make bench-streaming TEXT=corpus.jsonl TOKENIZER=dir
	$(OFFLINE) $(BIN)/python -m benchmarks $(TEXT) streaming --tokenizer $(or $(TOKENIZER),$(error Name a TOKENIZER folder))

roofline: .venv-cuda/.ready  ## Estimate a step on a mock H100: make roofline TEXT=corpus.jsonl
	$(ON_MOCK) -m benchmarks.roofline $(or $(TEXT),$(error Name a text file: make roofline TEXT=corpus.jsonl)) $(ARGS)

lora-memory: .venv-cuda/.ready  ## Estimate the memory of LoRA and QLoRA on a 7B Llama, on the mock.
	$(ON_MOCK) -m benchmarks.lora

docs: .venv/.ready  ## Write docs/api.md from the docstrings, and docs/flags.md from the arguments.
	$(BIN)/python -m scripts.generate_docs

.venv/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile $(TORCH) --editable '.[dev]'
	touch $@

.venv/.cluster-ready: .venv/.ready
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --no-compile --no-build-isolation deepspeed bitsandbytes
	touch $@

.venv/.s3-ready: .venv/.ready
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[s3]'
	if command -v micromamba; then micromamba create --quiet -y -p $(CURDIR)/.venv/seaweedfs -c conda-forge seaweedfs; fi
	touch $@

.venv/.published-ready: .venv/.ready
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[gguf,qlora]' trl
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --upgrade --target .venv/transformers-4 \
		'transformers==4.57.*' 'huggingface-hub==0.36.*' 'tokenizers==0.22.*'
	if command -v micromamba; then micromamba create --quiet -y -p $(CURDIR)/.venv/llama.cpp -c conda-forge 'llama.cpp=*=cpu*'; fi
	touch $@

# It does not build this package, so it may run beside another install.
.venv-cuda/.torch-ready:
	test -x .venv-cuda/bin/python || $(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install --quiet --no-compile $(CUDA_TORCH)
	touch $@

.venv-cuda/.ready: pyproject.toml | .venv-cuda/.torch-ready
	.venv-cuda/bin/python -m pip install --quiet --no-compile $(CUDA_TORCH) 'nvidia-cuda-crt==13.0.*' \
		pytest pytest-xdist hypothesis scipy --editable '.[qlora]'
	touch $@
