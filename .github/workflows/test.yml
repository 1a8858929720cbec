name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Linux x86, runner: ubuntu-24.04 }
          - { name: Linux Arm, runner: ubuntu-24.04-arm }
          - { name: macOS on Apple silicon, runner: macos-15 }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install sshd and rsync, without which the tests of --on skip
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends openssh-server rsync
      # Nothing is cached: llama.cpp is compiled for the runner's own CPU, and those differ.
      - id: setup
        run: make setup
      - run: make test
      - run: make demo
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
