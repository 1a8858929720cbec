#!/bin/sh
# Installs edge-rec into .venv, at the versions in constraints.txt, with one of its extras:
#   sh scripts/setup.sh serve|build|dev
# $PYTHON names the Python to use. Without it, .venv keeps its own, and a new one gets python3.
# `serve` is all that a device needs. It does nothing if that is already done.
set -eu
cd "$(dirname "$0")/.."
extra=${1:-build}

fail() {
    echo "Error: $*" >&2
    exit 2
}

install() {
    .venv/bin/python -m pip install --constraint constraints.txt "$@"
}

has() {
    .venv/bin/python -m pip show --quiet "$1" 2>/dev/null
}

llama_works() {
    .venv/bin/python -c 'from edge_rec.runtime.bindings.ggml import ggml; ggml()' 2>/dev/null
}

# Only these versions have wheels of all that constraints.txt names.
is_supported() {
    "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))'
}

installation_of() {
    "$1" -c 'import os, sys; print(os.path.realpath(sys.base_prefix), sys.version)'
}

venv_is_usable() {
    .venv/bin/python -m pip --version >/dev/null 2>&1 && is_supported .venv/bin/python || return 1
    [ -z "${PYTHON:-}" ] || [ "$(installation_of "$PYTHON")" = "$(installation_of .venv/bin/python)" ]
}

# torch has no wheels for an older system, and that should show before minutes of compiling.
check_system() {
    .venv/bin/python - <<'END' || fail "torch needs 64-bit Linux with glibc 2.28, or macOS 14 on Apple silicon.
To evaluate and serve only, which needs no torch: make device"
import platform, sys
mac = platform.mac_ver()[0]
version = tuple(map(int, (mac or platform.libc_ver()[1] or "0").split(".")))
machines = ("arm64",) if mac else ("x86_64", "aarch64")
sys.exit(sys.maxsize < 2**32 or platform.machine() not in machines or version < ((14,) if mac else (2, 28)))
END
}

# A compiler takes up to 450 MB.
jobs_that_fit() {
    .venv/bin/python -c '
import os
memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
print(max(1, min(os.cpu_count(), (memory - 400_000_000) // 450_000_000)))'
}

compile_llama() {
    for compiler in "${CC:-cc}" "${CXX:-c++}"; do
        $compiler --version >/dev/null 2>&1 ||
            fail "llama-cpp-python is compiled here, and the compiler '$compiler' is missing.
Debian, Ubuntu, Raspberry Pi OS: sudo apt install build-essential
macOS: xcode-select --install"
    done
    echo "Compiling llama-cpp-python. This takes a few minutes, and happens once."
    # Raspberry Pi OS keeps /tmp in memory, which the compilers need.
    TMPDIR="${TMPDIR:-/var/tmp}" \
        CMAKE_ARGS="-DLLAVA_BUILD=OFF -DCMAKE_PROJECT_INCLUDE=$settings ${CMAKE_ARGS:-}" \
        CMAKE_BUILD_PARALLEL_LEVEL="${CMAKE_BUILD_PARALLEL_LEVEL:-$(jobs_that_fit)}" \
        install "$@" llama-cpp-python
}

# On Linux, the usual torch brings 3 GB of CUDA packages.
install_cpu_torch() {
    [ "$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null || return 0
    echo "Installing torch for the CPU."
    install --no-deps --retries 0 --timeout 10 --index-url https://download.pytorch.org/whl/cpu torch ||
        echo "PyTorch's CPU builds cannot be reached, so torch comes with the other packages."
}

if ! venv_is_usable; then
    python=${PYTHON:-python3}
    is_supported "$python" ||
        fail "edge-rec needs Python 3.11 to 3.14, and '$python' is not one. Name one: make PYTHON=python3.13"
    # The command may be that of .venv itself, which is about to be emptied.
    python=$("$python" -c 'import os, sys; print(os.path.realpath(sys.executable))')
    echo "Making a new .venv with $python."
    "$python" -m venv --clear .venv ||
        fail "Python cannot make a virtual environment. On Debian: sudo apt install python3-venv"
fi

# CMAKE_ARGS is split at spaces, which the checkout's path may hold.
settings=$(mktemp /var/tmp/edge-rec.XXXXXX)
trap 'rm -f "$settings"' EXIT
cp scripts/llama.cmake "$settings"

wanted="$(pwd) $(cat pyproject.toml constraints.txt | cksum)"
if ! grep -qsxF -e "$wanted $extra" -e "$wanted dev" .venv/installed; then
    [ "$extra" = serve ] || check_system
    has llama-cpp-python || compile_llama
    [ "$extra" = serve ] || has torch || install_cpu_torch
    echo "Installing edge-rec[$extra] into .venv."
    install --editable ".[$extra]"
    same_versions=$(grep -sF "$wanted " .venv/installed || :)
    printf '%s\n' "$same_versions" "$wanted $extra" >.venv/installed
fi

# A build is tuned to the CPU it was made on, so a copied .venv or a cached wheel may not run.
llama_works || compile_llama --force-reinstall --no-cache-dir --no-deps
