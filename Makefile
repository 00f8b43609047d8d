# Each target makes the virtual environment that it needs.
PYTHON ?= python3
# `make test ENV=dev` adds PyTorch, JAX and MPI, whose tests are otherwise skipped.
ENV ?= test

.PHONY: demo test docs oldest lint stress bench
.PRECIOUS: .venv-%/installed

demo: .venv-examples/installed
	@.venv-examples/bin/python docs/examples/digits.py

test: .venv-$(ENV)/installed
	.venv-$(ENV)/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(PYTEST_ARGS)

# The manual as a searchable site, in site/. It fails on a broken link or anchor.
docs: .venv-docs/installed
	.venv-docs/bin/zensical build --clean --strict
	@echo "To read it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory site"

# The two trainers, on the oldest releases that their extras allow.
oldest: .venv-dev/installed
	.venv-dev/bin/python -m pip install --quiet --upgrade --no-deps --target .venv-dev/oldest \
	    lightning==2.5.0.post0 transformers==5.25.0
	PYTHONPATH=$(CURDIR)/.venv-dev/oldest .venv-dev/bin/python -m pytest \
	    tests/interop/lightning tests/interop/transformers -k "killed_twice and not ranks and not FSDP2"

lint: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

stress: .venv-bench/installed
	.venv-bench/bin/python -m pytest -m stress $(PYTEST_ARGS)

# `make bench ONLY=updates` runs one. The two variables would hold OpenBLAS to an old kernel.
ONLY ?= $(patsubst tests/benchmarks/bench_%.py,%,$(wildcard tests/benchmarks/bench_*.py))
bench: .venv-bench/installed
	@.venv-bench/bin/python -m compileall -q confser
	@for topic in $(ONLY); do \
	    env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE .venv-bench/bin/python -m tests.benchmarks.bench_$$topic || exit; \
	done

.venv-%/installed: setup.cfg
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --editable ".[$*]" $(PIP_ARGS)
	@touch $@
