#!/bin/sh
# Installs edge-rec outside the checkout, from a wheel and from a git URL of the last commit,
# and runs the demo from each.
set -eu
cd "$(dirname "$0")/.."
checkout=$(pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv venv
pip="venv/bin/python -m pip --quiet"
$pip wheel --no-deps --wheel-dir wheel "$checkout"
cp "$checkout/scripts/llama.cmake" .
export CMAKE_ARGS="-DLLAVA_BUILD=OFF -DCMAKE_PROJECT_INCLUDE=$scratch/llama.cmake ${CMAKE_ARGS:-}"

for source in "$(echo wheel/*.whl)[build]" "edge-rec[build] @ git+file://localhost$checkout"; do
    $pip install --constraint "$checkout/constraints.txt" "$source"
    venv/bin/edge-rec doctor >doctor.txt
    venv/bin/edge-rec demo --out demo >demo.txt 2>demo.log || { cat demo.log; exit 1; }
    echo "$source: $(head -n 1 demo.txt)"
    $pip uninstall --yes edge-rec
    rm -r demo
done
