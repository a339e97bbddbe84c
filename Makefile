PYTHON ?= python3
BIN := .venv/bin
# The models in the tests are small, so two processes with a thread each beat one with two.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo class test test-slow test-vllm vllm gpu-check rehearsal lint

# With `exec`, a SIGTERM that make passes on reaches the launcher, and not a shell in between.
demo: .venv/installed  # more flags: make demo ARGS="--seed 1"
	exec $(BIN)/accelerate launch --quiet --num_processes 1 --num_machines 1 \
		--mixed_precision no --dynamo_backend no train.py $(ARGS)

class: .venv/installed-class  # for the exercises and the notebook
	@echo "Ready. Run 'source .venv/bin/activate', and follow docs/guide.md."

test: .venv/installed-dev
	$(PYTEST) -m "not vllm and not slow" $(ARGS)

test-slow: .venv/installed-dev
	$(PYTEST) -m slow $(ARGS)

test-vllm: .venv/installed-dev vllm
	$(BIN)/python -m pytest -m vllm $(ARGS)

vllm: .venv/installed-vllm

# This installs nothing. It checks the active environment, since that is the one you will train in.
gpu-check:
	$(PYTHON) experiments/gpu_check.py $(ARGS)

rehearsal: .venv/installed-dev
	$(BIN)/python experiments/rehearsal.py $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nanotir needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/installed-class: requirements-class.txt .venv/installed
	$(BIN)/pip install -r requirements-class.txt
	touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(BIN)/pip install -r requirements-dev.txt
	$(BIN)/pip install --no-deps qwen-agent==0.0.34  # only for its file with Qwen's vocabulary
	touch $@

.venv/installed-vllm: requirements-gpu.txt .ci/install_vllm.py .venv/installed
	$(BIN)/python .ci/install_vllm.py
	touch $@
