#!/bin/sh
# Installs edge-rec and its tools into .venv, at the versions in constraints.txt.
# It does nothing if that is already done.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

fail() {
    echo "Error: $*" >&2
    exit 2
}

install() {
    .venv/bin/python -m pip install --quiet --constraint constraints.txt "$@"
}

llama_works() {
    .venv/bin/python -c 'from edge_rec.runtime.bindings.ggml import ggml; ggml()' 2>/dev/null
}

compile_llama() {
    for compiler in "${CC:-cc}" "${CXX:-c++}"; do
        $compiler --version >/dev/null 2>&1 ||
            fail "llama-cpp-python is compiled here, and the compiler '$compiler' is missing.
Debian, Ubuntu, Raspberry Pi OS: sudo apt install build-essential
macOS: xcode-select --install"
    done
    echo "Compiling llama-cpp-python. This takes about 7 minutes on 2 cores, and happens once."
    CMAKE_ARGS="-DLLAVA_BUILD=OFF ${CMAKE_ARGS:-}" \
        CMAKE_BUILD_PARALLEL_LEVEL="${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}" \
        install "$@" llama-cpp-python
}

if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "edge-rec needs Python 3.11 or later. Name one: make PYTHON=python3.11"
    "$python" -m venv .venv ||
        fail "Python cannot make a virtual environment. On Debian: sudo apt install python3-venv"
fi

wanted="$(pwd) $(cat pyproject.toml constraints.txt | cksum)"
if [ "$(cat .venv/installed 2>/dev/null)" != "$wanted" ]; then
    .venv/bin/python -m pip freeze | grep -i '^llama.cpp.python' >/dev/null || compile_llama
    echo "Installing edge-rec, torch and the test tools into .venv."
    install --editable '.[dev]'
    echo "$wanted" >.venv/installed
fi

# A build is tuned to the CPU it was made on, so a copied .venv or a cached wheel may not run.
llama_works || compile_llama --force-reinstall --no-cache-dir --no-deps
