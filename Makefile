# Every target sets up what it needs in .venv, from Python 3.11 or later alone.
PYTHON ?= python3
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := .venv/$(SCRIPTS)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
KERNELS := $(wildcard src/canter/native/*.cc src/canter/native/*.h)

.PHONY: demo test test-windows test-newest quick lint native bytecode docs release proto peers

demo: .venv/.base  ## Train an agent and score it.
	$(BIN)/canter train CartPole-v1 --out runs/demo --force
	$(BIN)/canter eval runs/demo

test: lint native bytecode .venv/.node  ## Every check that CI runs.
	$(BIN)/pytest --numprocesses 2 --dist worksteal
	XLA_FLAGS= PJRT_NPROC=2 $(BIN)/pytest --numprocesses 2 tests/training/optimised.py

quick: lint native bytecode  ## Without the tests that are marked slow.
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

test-windows:  ## The quick tests and those marked system, on Python for Windows under Wine.
	scripts/wine.sh -m pytest --numprocesses 2 --dist worksteal -m "not slow or system" -rsfE

test-newest:  ## The tests with the newest releases, as in `make test-newest PYTHON=python3.13`.
	$(PYTHON) -m venv --clear .newest
	.newest/$(SCRIPTS)/python -m pip install --quiet --requirement tests/newest.txt
	.newest/$(SCRIPTS)/python -m pip install --quiet --no-deps dm-control
	.newest/$(SCRIPTS)/pytest --numprocesses 2 --dist worksteal
	XLA_FLAGS= PJRT_NPROC=2 .newest/$(SCRIPTS)/pytest --numprocesses 2 tests/training/optimised.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

native: src/canter/native/built/baseline.bin  ## Compile the kernels again, if they have changed.

src/canter/native/built/baseline.bin: hatch_build.py $(KERNELS) | .venv/.dev
	$(BIN)/python hatch_build.py

# Where PYTHONDONTWRITEBYTECODE is set, each process that a test starts would compile the source anew.
bytecode: .venv/.dev
	$(BIN)/python -m compileall -q src

docs: .venv/.base  ## Rewrite the generated tables in docs/.
	$(BIN)/python scripts/doc_tables.py

release: .venv/.dev test-windows  ## Store this version's names and runs, which the tests then hold later ones to.
	PYTHONPATH=tests/support $(BIN)/python -m release.runs
	PYTHONPATH=tests/support $(BIN)/python -m release.layouts

proto: .venv/.dev  ## Regenerate the module of Unity's messages.
	$(BIN)/python -m grpc_tools.protoc -Isrc --python_out=src --pyi_out=src src/canter/unity/messages.proto

peers:  ## What the benchmarks compare against, in an environment of its own.
	$(PYTHON) -m venv .peers
	.peers/$(SCRIPTS)/python -m pip install --quiet --requirement benchmarks/peers.txt

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

# For the manual's JavaScript example and Khronos's glTF validator. Their tests are skipped without npm.
.venv/.node: Makefile | .venv/pyvenv.cfg
	if command -v npm >/dev/null; then \
	  npm install --silent --no-save --prefix .venv/node onnxruntime-web@1.31.1 \
	    gltf-validator@2.0.0-dev.3.10 && touch $@; fi

.venv/.base: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) --editable ".[all,dev]"
	touch $@ .venv/.base
