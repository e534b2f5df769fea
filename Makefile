PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test lint benchmark

demo: .venv/installed
	rm -rf demo-output
	$(BIN)/dicomnode demo --out demo-output

# Two workers with a thread each: much of the time goes to DICOM, which uses one core.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed-benchmark
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.dvhs
	$(BIN)/python -m benchmarks.sliding
	$(BIN)/python -m benchmarks.synthesis
	$(BIN)/python -m benchmarks.motion_regions
	$(BIN)/python -m benchmarks.breathing_courses
	$(BIN)/python -m benchmarks.calibration
	$(BIN)/python -m benchmarks.alerts
	$(BIN)/python -m benchmarks.samplers
	$(BIN)/python -m benchmarks.gpu
	$(BIN)/python -m benchmarks.devices
	$(BIN)/python -m benchmarks.load
	$(BIN)/python -m benchmarks.faults

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@

.venv/installed-benchmark: .venv/installed-dev
	$(INSTALL) --editable '.[benchmark]'
	touch $@
