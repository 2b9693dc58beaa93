name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      matrix:
        python: ["3.11", "3.12"]
    container:
      image: python:${{ matrix.python }}-bookworm
      # The Slurm tests make a network namespace.
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - name: Install the system packages, then run make test
        run: bash .ci/run
