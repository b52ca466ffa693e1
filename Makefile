PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-slow docs gpu bench soak

demo: $(READY)
	$(BIN)/kfac-family demo

test: $(READY) docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

test-slow: $(READY)
	$(BIN)/pytest -m slow

docs: $(READY)
	$(BIN)/mkdocs build --strict

# Uses the Python at hand, which has the CUDA build of torch, and needs no network and no data.
gpu: export PYTHONPATH := .:layers:analysis:$(PYTHONPATH)
gpu:
	$(PYTHON) -c "import torch; print(torch.cuda.get_device_name(), torch.__version__)"
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -m "cuda and not slow" -n auto
	$(PYTHON) -m pytest -q benchmarks --device cuda --benchmark-quiet

bench: $(READY)
	$(BIN)/pytest benchmarks --benchmark-quiet --results benchmarks/results/ratios.csv

soak: $(READY)
	$(BIN)/python benchmarks/soak.py --jobs 2

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
