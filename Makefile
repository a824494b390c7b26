# The interpreter that .python-version names, or else the system's. The fallback is resolved outside
# the checkout, where a version manager would otherwise insist on .python-version.
find_python = $(shell { $(1) -c '$(PRINT_EXECUTABLE)' || (cd / && $(1) -c '$(PRINT_EXECUTABLE)') \
	|| (cd / && python3 -c '$(PRINT_EXECUTABLE)'); } 2>/dev/null)
PRINT_EXECUTABLE := import sys; print(sys.executable)
PYTHON ?= $(call find_python,python$(shell cat .python-version))
LATEST_PYTHON ?= $(call find_python,python3.15)

BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --only-binary :all:
# The stamp's name holds the version, so that another PYTHON gets a new environment.
VENV_STAMP := .venv/$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)').stamp
CORE_STAMP := .venv/core.stamp
DEV_STAMP := .venv/dev.stamp

.PHONY: demo test lint bench check-wheel

demo: $(CORE_STAMP)
	$(BIN)/altmin demo

# One test process for each core, so BLAS gets one thread in each.
test: $(DEV_STAMP)
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist worksteal

lint: $(DEV_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Where these two variables are set, they slow NumPy and the peers alike.
bench: $(DEV_STAMP)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ONLY)

# Build the wheel, install it alone on the latest Python, and run the demo outside the checkout.
check-wheel:
	set -e; directory=$$(mktemp -d); trap 'rm -rf "$$directory"' EXIT; cd "$$directory"; \
	$(LATEST_PYTHON) -m venv venv; \
	venv/bin/python -m pip wheel --quiet --no-deps "$(CURDIR)"; \
	venv/bin/python $(PIP_INSTALL) --no-compile altmin-*.whl; \
	venv/bin/python --version; \
	venv/bin/altmin demo --strict; \
	test -s altmin-demo.html

$(VENV_STAMP):
	$(PYTHON) -m venv --clear .venv
	touch $@

$(CORE_STAMP): $(VENV_STAMP) pyproject.toml
	$(BIN)/python $(PIP_INSTALL) --editable .
	touch $@

$(DEV_STAMP): $(VENV_STAMP) pyproject.toml
	$(BIN)/python $(PIP_INSTALL) --editable ".[distributed,imaging]" --group dev
	touch $@ $(CORE_STAMP)
