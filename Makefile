# Needs only Python 3.11+ and make. Everything is installed into .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-fast test-slow lint install

# The example has a real fault, so status 1 is the expected result.
demo: $(READY)
	$(BIN)/opdrift check examples/upsampler.py --target tosa; test $$? -eq 1

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile

# The centre of the product, for use between commits.
FAST := bundle released engine/graph engine/execute engine/record engine/capture/test_proof.py \
	commands/test_check.py commands/test_honest_reports.py engine/diagnose/test_causes.py \
	engine/diagnose/test_local_errors.py engine/diagnose/test_other_stages.py engine/diagnose/test_sequence.py

test-fast: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile $(addprefix tests/,$(FAST))

test-slow: $(READY)
	$(BIN)/pytest -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint constraints.txt --editable '.[all,dev]'
	$(BIN)/python -m compileall -q src
	touch $@
