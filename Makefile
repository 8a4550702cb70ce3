PYTHON ?= python3
BIN := .venv/bin
CPU_TORCH ?= torch==2.13.0
# torch_xla asks a cloud metadata server for the TPU type unless these are set.
XLA_ENV := PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v4-8

# uv installs no bytecode. Where this is set, as in many containers, every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-slow test-cuda test-conformance test-xla test-floors test-notebooks test-package lint bench bench-gpu install

install: .venv/installed

demo: .venv/library
	$(BIN)/metalm demo

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile

test-slow: install
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

test-cuda: .venv-cpu/installed
	.venv-cpu/bin/pytest -q -rs -n 2 --dist loadfile -m slow tests/cuda --ignore tests/cuda/test_benchmark.py

test-conformance: install
	$(BIN)/pytest -q -n 2 -m '' tests/conformance

test-xla: .venv-xla/installed
	$(XLA_ENV) .venv-xla/bin/pytest -q -n 2 --dist loadfile -m xla tests/xla tests/test_notebooks.py

test-floors: .venv-floors/installed
	.venv-floors/bin/pytest -q -n 2 --dist loadfile

test-notebooks: install
	$(BIN)/pytest -q -n 2 -m notebook tests/test_notebooks.py

test-package: install
	bash .ci/check-package

bench: install
	$(BIN)/uv pip install -q -p .venv -e '.[bench]'
	$(BIN)/uv pip install -q -p .venv --no-deps litgpt==0.5.13  # Its pins conflict with transformers'.
	$(BIN)/python -m benchmarks.suite $(or $(DATA),$(error Set DATA to the data folder: see docs/performance.md)) $(ARGS)

bench-gpu: install
	$(BIN)/uv pip install -q -p .venv -e '.[bench-gpu]'
	CUDA_VISIBLE_DEVICES=$(or $(GPU),0) $(BIN)/python -m benchmarks.gpu $(ARGS)

docs: install
	$(BIN)/mkdocs build
	@echo "The manual is build/site/index.html"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/check_private_members.py

# What PIP_ARGS names, such as a build of torch, is installed first and then kept.
$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q uv $(PIP_ARGS)

.venv/library: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -p .venv -e .
	touch $@

.venv/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -p .venv -e '.[dev]'
	touch $@

# The simulated GPU takes the place of CUDA, so it needs a build of torch that has none.
.venv-cpu/installed: pyproject.toml
	$(PYTHON) -m venv .venv-cpu
	.venv-cpu/bin/python -m pip install -q uv $(CPU_TORCH)
	.venv-cpu/bin/uv pip install -q -p .venv-cpu -e '.[test]'
	touch $@

.venv-xla/installed: pyproject.toml
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/python -m pip install -q uv
	.venv-xla/bin/uv pip install -q -p .venv-xla -e '.[xla,test]'
	touch $@

.venv-floors/installed: .venv/installed
	$(BIN)/uv venv -q --clear -p $(BIN)/python .venv-floors
	$(BIN)/uv pip install -q -p .venv-floors --resolution lowest-direct -e .
	$(BIN)/uv pip install -q -p .venv-floors -e '.[test]'
	touch $@
