#!/bin/sh
# Builds the device half in out/arm, to be run under qemu-user: for a Raspberry Pi 4, a Pi 5, and a
# CPU with i8mm, as newer Macs have. It leaves out/arm/root/usr/bin/python-pi4, python-pi5 and
# python-i8mm, and does nothing that is already done.
set -eu
cd "$(dirname "$0")/.."
arm=$(pwd)/out/arm
root=$arm/root
pip=".venv/bin/python -m pip --quiet"

for tool in qemu-aarch64-static aarch64-linux-gnu-g++ cmake apt-get; do
    command -v $tool >/dev/null || {
        echo "Error: $tool is missing. On Debian:" >&2
        echo "sudo apt install qemu-user-static g++-aarch64-linux-gnu cmake" >&2
        exit 2
    }
done

# Debian's own Python for arm64, fetched with apt's state kept here, and only unpacked.
fetch_python() {
    mkdir -p "$arm/apt/lists/partial" "$arm/apt/archives/partial" "$root"
    : >"$arm/apt/status"
    apt="apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o Dir::State::Lists=$arm/apt/lists -o Dir::State::status=$arm/apt/status
        -o Dir::Cache=$arm/apt -o APT::Sandbox::User=$(id -un)"
    $apt update
    $apt install --yes --download-only --no-install-recommends python3 libstdc++6
    for package in "$arm"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
    [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
}

fetch_packages() {
    version=$(basename "$(readlink "$root/usr/bin/python3")" | sed 's/python//')
    base=$(.venv/bin/python -c '
import tomllib
needed = tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]
print(*(name for name in needed if not name.startswith("llama-cpp-python")))')
    $pip install --constraint constraints.txt --target "$arm/packages" --only-binary :all: \
        --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 \
        --python-version "$version" --upgrade $base diskcache
}

fetch_source() {
    $pip download --constraint constraints.txt --no-deps --no-binary llama-cpp-python \
        --dest "$arm/source" llama-cpp-python
    tar -xzf "$arm"/source/*.tar.gz -C "$arm/source" --strip-components 1
    cp -R "$arm/source/llama_cpp" "$arm/packages/"
}

# The boards share one build tree, so the second compiles only ggml's CPU kernels again. Those are
# optimised as in a real build. llama.cpp's own code is not, which saves most of the time.
compile() {
    cmake -S "$arm/source/vendor/llama.cpp" -B "$arm/build" --log-level=ERROR \
        -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
        -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
        -DCMAKE_BUILD_TYPE=Release -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON -DBUILD_SHARED_LIBS=ON \
        -DCMAKE_PROJECT_INCLUDE="$(pwd)/scripts/arm.cmake" -DLLAMA_BUILD_COMMON=OFF \
        -DLLAMA_BUILD_TOOLS=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_BUILD_UI=OFF -DGGML_OPENMP=OFF \
        -DGGML_NATIVE=OFF -DGGML_CPU_ARM_ARCH="$2" >/dev/null
    cmake --build "$arm/build" --target llama --parallel "$(nproc)" >/dev/null
    mkdir -p "$arm/$1"
    cp -P "$arm"/build/bin/lib*.so* "$arm/$1/"
}

# Python starts its workers by its own name, which must lead back into the emulator.
write_python() {
    cat >"$root/usr/bin/python-$1" <<END
#!/bin/sh
unset PYTHONDONTWRITEBYTECODE  # Compiling Python's library at every start is slow in the emulator.
export PYTHONPATH="$(pwd):$arm/packages" LLAMA_CPP_LIB_PATH="$arm/$1"
exec qemu-aarch64-static -cpu $2 -L "$root" -0 "\$0" "$root/usr/bin/python3" "\$@"
END
    chmod +x "$root/usr/bin/python-$1"
}

once() {
    done_mark="$arm/done/$(echo "$*" | cat - constraints.txt | cksum | tr ' ' -)"
    [ ! -e "$done_mark" ] || return 0
    echo "$*"
    "$@"
    mkdir -p "$arm/done"
    : >"$done_mark"
}

once fetch_python
once fetch_packages
once fetch_source
once compile pi4 armv8-a+crc
once compile pi5 armv8.2-a+dotprod+fp16
once compile i8mm armv8.6-a+dotprod+fp16+i8mm
write_python pi4 cortex-a72
write_python pi5 cortex-a76
write_python i8mm max,sve=off
