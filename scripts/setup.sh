#!/usr/bin/env bash
# Makes .venv and installs the package in it. `scripts/setup.sh dev` adds the test and lint tools, and with
# micromamba, mamba or conda on the PATH the S3 server that some tests start.
# It does nothing when .venv already matches pyproject.toml. PYTHON, VENV and TORCH_VERSION override the defaults,
# and TORCH_BUILD=cuda takes a CUDA build even on a machine with no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."

extra=${1:-} venv=${VENV:-.venv}
stamp=$venv/installed-${extra:-base}
conda=
[[ $extra == dev ]] && conda=$(type -P micromamba || type -P mamba || type -P conda || true)
wanted="$(cksum < pyproject.toml) ${TORCH_VERSION:-} $PWD${conda:+ with an S3 server}"
[[ -f $stamp && $(<"$stamp") == "$wanted" ]] && exit 0

if [[ ! -x $venv/bin/pip ]]; then
    for python in ${PYTHON:-python3 python3.12 python3.11} ""; do
        [[ -n $python ]] || { echo "error: Python 3.11 or 3.12 is needed; install one, or set PYTHON" >&2; exit 1; }
        "$python" -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null && break
    done
    "$python" -m venv "$venv"
fi
install() { "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@"; }

echo "installing into $venv"
torch=torch==${TORCH_VERSION:-2.13.0}
if [[ ${TORCH_BUILD:-} == cuda || $(uname) != Linux ]] || nvidia-smi -L &>/dev/null; then
    install "$torch"
else
    # Plain torch on Linux brings gigabytes of CUDA libraries. Prefer a CPU build that pip already knows of.
    install "$torch+cpu" 2>/dev/null || install "$torch+cpu" --index-url https://download.pytorch.org/whl/cpu
fi
install --editable ".${extra:+[$extra]}"
if [[ -n $conda && ! -x $venv/s3-server/bin/rclone ]]; then
    "$conda" create --quiet --yes --prefix "$(cd "$venv" && pwd)/s3-server" --override-channels --channel conda-forge rclone
fi
echo "$wanted" > "$stamp"
