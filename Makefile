PYTHON ?= python3
BIN := .venv/bin
UV := .tools/uv/bin/uv
# Wheels only: a missing wheel fails at once with its name, instead of starting a source build.
INSTALL := $(UV) pip install --quiet --python .venv --only-binary :all: --constraints constraints.txt

.PHONY: run test test-slow lint bench constraints

# Options go in ARGS, as in `make run ARGS="--port 9000"`.
run: .venv/.has-kernels
	$(BIN)/fitwell serve $(ARGS)

# The modules and kernels are compiled once here, and not by each of the processes that the tests start.
# Three run the tests, since one is often waiting for a lease to expire or a server to respond.
# Idle BLAS and OpenMP threads sleep at once, where they would spin on a core that another process needs.
test test-slow: export OPENBLAS_THREAD_TIMEOUT = 4
test test-slow: export OMP_WAIT_POLICY = passive
test: MARKERS = not slow
test-slow: MARKERS = slow
test-slow: .venv/.has-generator
test test-slow: .venv/.has-test .venv/.has-kernels
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "$(MARKERS)" $(ARGS)

lint: .venv/.has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Pins the latest releases that pyproject.toml allows, for every platform.
constraints: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --all-extras --universal --upgrade --only-binary :all: \
		--no-header --no-annotate --output-file constraints.txt

# --target works with an externally managed Python too. It runs outside the checkout, where pyenv would
# refuse to start Python if the version in .python-version is not installed.
$(UV):
	cd / && $(PYTHON) -m pip install --quiet --only-binary :all: --constraint "$(CURDIR)/constraints.txt" \
		--target "$(CURDIR)/.tools/uv" uv

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv

.venv/.has-service: pyproject.toml constraints.txt .venv/pyvenv.cfg | $(UV)
	$(INSTALL) --compile-bytecode --editable .
	touch $@

.venv/.has-test .venv/.has-bench: .venv/.has-%: .venv/.has-service | $(UV)
	$(INSTALL) --compile-bytecode --editable ".[$*]"
	touch $@

# Compiled here at normal priority. A worker runs at FITWELL_JOB_NICE, and needs minutes on a busy machine.
.venv/.has-kernels: .venv/.has-service $(shell find engine -name '*.py')
	@echo "Compiling the numerical kernels. The first run takes about a minute."
	$(BIN)/python -m compileall -q app engine migrations
	$(BIN)/python -m app.worker.warmup
	touch $@

# The client generator has its own environment, because it caps the versions of httpx and typer.
.venv/.has-generator: Makefile .venv/pyvenv.cfg | $(UV)
	UV_TOOL_DIR=.venv/tools UV_TOOL_BIN_DIR=$(BIN) \
		$(UV) tool install --quiet --force --python $(BIN)/python --no-build openapi-python-client==0.29.1
	touch $@
