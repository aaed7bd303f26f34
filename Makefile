PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
# The slower half of the tests, which train whole programs from end to end.
PROGRAMS := tests/strategies/test_conformance.py tests/test_docs.py tests/examples tests/models tests/testing tests/verify \
	tests/cli/test_programs.py tests/launchers/test_script.py tests/lightning/test_ecosystem.py
export PATH := $(BIN):$(PATH)
# The tests start hundreds of processes, which should not each compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install environments demo test test-programs test-optional lint test-horovod test-xla test-slurm test-oldest \
	test-wheel test-gpu test-stand-in test-torch-releases test-ray test-spark test-projects bench bench-gpu docs

install: $(INSTALLED)

# The two that take longest to build. Their suites would build them too, but this can run beside `install`.
environments:
	scripts/test-horovod --version
	scripts/test-xla --version

# torch goes first and alone, so that no other package's requirement picks the build.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/language_model.py $(ARGS)

# A file stays with one worker, since its tests share fixtures that start processes.
test: install
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile $(addprefix --ignore=,$(PROGRAMS)) $(ARGS)

test-programs: install
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile $(PROGRAMS) $(ARGS)

test-optional: install
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile -m "optional and not (gpu or ray or spark)" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-horovod test-xla:
	scripts/$@ $(ARGS)

test-slurm test-oldest test-wheel test-projects: install
	scripts/$@ $(ARGS)

test-ray test-spark: install
	scripts/$@ $(if $(WITH_HOROVOD),--horovod) $(ARGS)

test-gpu: install
	$(BIN)/pytest -m gpu tests/gpu $(ARGS)

test-stand-in: install
	$(BIN)/python -m tests.stand_in -m pytest -m "gpu and not optional" --numprocesses $(WORKERS) tests/gpu $(ARGS)

# The oldest release of torch that rankwise allows and the newest that it has run on, side by side.
test-torch-releases:
	$(MAKE) --jobs 2 --output-sync --keep-going test-torch-2.9 test-torch-2.14

test-torch-2.%:
	scripts/test-torch 2.$* $(ARGS)

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: install
	$(BIN)/python -m benchmarks gpu $(ARGS)

# Only TABLES=1 rewrites the generated tables, so that the tests can find a stale one.
docs: install
	$(if $(TABLES),$(BIN)/python scripts/support_table.py docs/strategies.md)
	$(BIN)/mkdocs build --strict
