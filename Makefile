PYTHON ?= python$(shell cat .python-version)
# The directory of the Python interpreter. Override it to skip the installation into .venv.
BIN ?= .venv/bin
EXTRAS ?= dev
DATA ?= data/VOCdevkit/VOC2007
SCENES ?= data/scenes15
WORK ?= work
# Real photographs for the benchmarks, the GPU check and a few tests: any data set in VOC layout.
PHOTOS ?= $(firstword $(wildcard voc-mini ../shared/data/voc-mini $(DATA)))

INSTALLED = $(if $(filter .venv/bin,$(BIN)),.venv/installed-$(EXTRAS))
VOCFV = $(BIN)/python -m voc_fv
GPU_TESTS = $(patsubst %,tests/%,backend classifiers descriptors encoders vocabularies)
TABLE1 = llc sv ifk ifk-sp ifk-fine-sp exp1 exp2
TABLE2 = exp2 ifk-sp ifk-fine-sp
SEMANTIC = resnet-probe mean-logits probability-fv dmm-fv semantic-fv

.PHONY: demo install test lint data bench gpu-check cluster-check table1 table2 scenes
# The runs of a table compete for CPU cores and disk space, so they are executed sequentially.
.NOTPARALLEL:

demo: $(INSTALLED)
	@$(VOCFV) demo --work "$(WORK)/demo"

install: $(INSTALLED)

.venv/installed-%: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable ".[$*]"
	@touch "$@"

test: $(INSTALLED)
	VOCFV_PHOTOS="$(PHOTOS)" VOCFV_SCENES="$(abspath $(wildcard $(SCENES)))" $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

data: $(INSTALLED)
	@$(VOCFV) download voc2007 data $(if $(MIRROR),--mirror "$(MIRROR)")

# OPENBLAS_CORETYPE can restrict BLAS to an older CPU's kernels, which would slow the reference product P and the peers.
# With PYTHONDONTWRITEBYTECODE, every command would recompile the source, unlike an installed package.
bench: $(INSTALLED)
	$(if $(PHOTOS),,$(error The benchmarks need photographs: run `make data`, or set PHOTOS))
	@env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE -u PYTHONDONTWRITEBYTECODE $(BIN)/python scripts/bench.py "$(PHOTOS)" $(SECTIONS)

gpu-check: $(INSTALLED)
	@PYTHONPATH=".:$$PYTHONPATH" $(BIN)/python scripts/gpu_check.py $(if $(PHOTOS),"$(PHOTOS)") --tests $(GPU_TESTS)

cluster-check: $(INSTALLED)
	@PYTHONPATH="$(CURDIR)" scripts/cluster_check.sh $(BIN)/python

table1: $(TABLE1:%=column-%)
	@$(VOCFV) table 1 --work "$(WORK)"

table2: $(TABLE2:%=column-%)
	@$(VOCFV) table 2 --work "$(WORK)"

column-%: $(INSTALLED)
	@$(VOCFV) run $* --data "$(DATA)" --work "$(WORK)/$*" >&2
	@$(VOCFV) clean $* --work "$(WORK)/$*"

# The configs share one cache directory of network outputs, so the network runs once for the probe and once for the rest.
scenes: $(if $(INSTALLED),.venv/installed-deep)
	@for config in $(SEMANTIC); do \
	  $(VOCFV) run $$config --data "$(SCENES)" --work "$(WORK)/$$config" --cache "$(WORK)/scenes-outputs" >&2 || exit; \
	done
	@$(VOCFV) table scenes --work "$(WORK)"
