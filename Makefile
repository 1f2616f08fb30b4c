PYTHON ?= python3
VENV ?= .venv
DEVICE = cuda
REPORT = runs/gpu-check.md
BIN := $(VENV)/bin

.PHONY: demo docs gpu-check test

demo: $(VENV)/.installed
	$(BIN)/modcap train demo/pcsftr --work-dir runs/demo --overwrite
	$(BIN)/python tools/check_demo.py runs/demo

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mkdocs build --strict
	# The tests' models are too small to gain from threads.
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# It installs nothing, so that it runs with no network. `DEVICE=cpu` rehearses it at a reduced size.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) tools/gpu_check.py --device $(DEVICE) --report "$(REPORT)"

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs serve

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[det,dev,docs,geo,heif,hf,onnx,openai,parquet,raw,serve]" $(addprefix --editable ,$(wildcard plugins/*/))
	# mmcv-lite brings an OpenCV that needs display libraries. This one replaces its files.
	$(BIN)/pip install --force-reinstall --no-deps opencv-python-headless
	touch $@ $(VENV)/.installed
