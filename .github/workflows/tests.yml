name: Tests and wheels

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  tests:
    name: Tests, ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, windows-2025, macos-15]
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install OSMesa and Open MPI
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends libosmesa6 openmpi-bin
      - name: Install the pinned releases
        if: matrix.python == '3.11'
        run: python -m pip install --constraint constraints.txt --editable ".[all,dev]"
      - name: Install the newest releases
        if: matrix.python != '3.11'
        run: |
          python -m pip install --requirement tests/newest.txt
          python -m pip install --no-deps dm-control
      - name: Lint
        if: runner.os == 'Linux' && matrix.python == '3.11'
        run: |
          ruff check .
          ruff format --check .
          mypy
          lint-imports
      - name: Run all tests
        if: runner.os == 'Linux'
        run: |
          python -m pytest --numprocesses 2 --dist worksteal -rsfE
          XLA_FLAGS='' PJRT_NPROC=2 python -m pytest --numprocesses 2 tests/training/optimised.py
      - name: Run the quick tests and those marked system
        if: runner.os != 'Linux'
        run: python -m pytest --numprocesses 2 --dist worksteal -rsfE -m "not slow or system"

  wheels:
    name: Wheel, ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        # The Linux wheel needs the C++ library of the system that built it, or a later one.
        os: [ubuntu-22.04, windows-2025, macos-15]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Build
        run: |
          python -m pip install build
          python -m build
      - name: Check that the installed wheel has its kernels, and trains
        run: |
          python -m pip install dist/*.whl
          python -c "from canter.native.library import why_no_kernels as why; assert not why(), why()"
          canter train CartPole-v1 --steps 4k
      - uses: actions/upload-artifact@v4
        with:
          name: canter-${{ runner.os }}
          path: dist/
          if-no-files-found: error
