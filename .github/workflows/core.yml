name: core

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.12", "3.14"]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install . pytest hypothesis
      - run: python -m pytest --environment main tests/grading/bundles tests/grading/quality tests/grading/readers tests/grading/scoring tests/grading/tissue tests/integration/folder tests/integration/jobs tests/integration/qupath tests/integration/review
      - run: slidegrade demo

  wheel:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: bash .ci/check_wheel
