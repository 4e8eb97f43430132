#!/usr/bin/env bash
# Runs Python for Windows under Wine, with this tree's Canter installed: scripts/wine.sh -m pytest
#
# Each call builds a Windows wheel, kernels included, and installs it. All else is set up once, in
# .wine. CONTRIBUTING.md lists the programs that this needs.
set -euo pipefail
cd "$(dirname "$0")/.."

folder=$PWD/.wine
windows=$folder/python
version=3.11 # That of constraints.txt.
compiler=x86_64-w64-mingw32-g++-posix # Debian's -win32 variant lacks the mutex of XLA's headers.

export WINEPREFIX=$folder/prefix WINEDEBUG=-all
export LC_ALL=C.UTF-8 # Wine decodes file names by the locale.
unset PYTHONPATH PYTHONDONTWRITEBYTECODE PYTHONUTF8 PYTHONIOENCODING

for program in wine micromamba "$compiler"; do
  if ! command -v "$program" >/dev/null; then
    echo "$program is not installed. See 'Windows' in CONTRIBUTING.md." >&2
    exit 1
  fi
done

set_up() {
  python3 -m venv "$folder/tools"
  "$folder/tools/bin/python" -m pip install --quiet uv
  if [[ ! -e $windows/python.exe ]]; then
    micromamba create --quiet --yes --prefix "$windows" --platform win-64 --channel conda-forge \
      "python=$version"
  fi
  wineboot --init
  winecfg -v win10
  # Rust's standard library, and so pydantic and safetensors, needs a function that Wine 8 lacks.
  "$compiler" -shared -static -x c++ - -lbcrypt \
    -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll" <<'CPP'
#include <windows.h>
#include <bcrypt.h>
extern "C" __declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE* buffer, SIZE_T size) {
  return BCryptGenRandom(nullptr, buffer, size, BCRYPT_USE_SYSTEM_PREFERRED_RNG) == 0;
}
CPP
  touch "$folder/ready"
}

install_canter() {
  local uv=$folder/tools/bin/uv
  CXX=$compiler _PYTHON_HOST_PLATFORM=win-amd64 \
    "$uv" build --quiet --wheel --clear --build-constraints constraints.txt --out-dir "$folder/dist"
  # A wheel without kernels has another tag, so this fails if they did not compile.
  local wheels=("$folder"/dist/*-win_amd64.whl)
  "$uv" pip install --quiet --target "$windows/Lib/site-packages" --only-binary :all: \
    --python-platform x86_64-pc-windows-msvc --python-version "$version" \
    --constraints constraints.txt --reinstall-package canter "${wheels[0]}[all,dev]"
}

[[ -e $folder/ready ]] || set_up
install_canter

export WINEPATH="Z:$windows;Z:$windows/Library/bin"
# NumPy needs Microsoft's C runtime, which comes with this Python, in place of Wine's.
export WINEDLLOVERRIDES="ucrtbase,vcruntime140,vcruntime140_1,msvcp140=native,builtin"
# Under Wine, that runtime takes only pipes as standard streams.
: | wine "$windows/python.exe" "$@" 2>&1 | cat
