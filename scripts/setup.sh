#!/usr/bin/env bash
# Makes .venv and installs the package in it. `scripts/setup.sh dev` adds the test and lint tools, and with
# micromamba, mamba or conda on the PATH the S3 server that some tests start.
#
# With NVIDIA GPUs it takes the newest torch that their driver runs, and the kernel libraries of the `gpu` extra.
# Without, it takes torch's small CPU build. It does nothing when .venv already matches the machine and pyproject.toml.
#
# PYTHON, VENV and TORCH_VERSION override the defaults. TORCH_BUILD overrides the choice of build: `cpu`, `cuda` for
# the default CUDA 13 build (on a login node with no GPU, say), or one of PyTorch's names, such as `cu126`.
set -euo pipefail
cd "$(dirname "$0")/.."

CPU_TORCH=2.13.0 GPU_TORCH=2.14.1 LAST_CU128_TORCH=2.11.0
extra=${1:-} venv=${VENV:-.venv} build=${TORCH_BUILD:-} version=${TORCH_VERSION:-} note=

fail() { echo "error: $*" >&2; exit 1; }

# Prints the environment's torch, such as 2.14.1+cu130, without the seconds that importing it takes.
installed_torch() {
    sed -n "s/^__version__ = ['\"]\(.*\)['\"]/\1/p" "$venv"/lib/python*/site-packages/torch/version.py 2>/dev/null || true
}

is_wanted_build() { [[ $1 == *+"$build" || ($build == cuda && $1 == *+cu13*) ]]; }

# Sets `build` from one line for each GPU, such as "580.65.06, 9.0": the driver and the compute capability.
choose_cuda_build() {
    local driver=${1%%.*} capabilities oldest newest
    local or_cpu="or set TORCH_BUILD=cpu to train on the CPU"
    ((driver >= 525)) || fail "NVIDIA driver $driver runs no build of torch 2.11 or newer; update it to 580, $or_cpu"
    capabilities=$(sed 's/.*, *//; s/\.//' <<<"$1" | sort -n)
    oldest=${capabilities%%$'\n'*} newest=${capabilities##*$'\n'}
    if ((driver >= 580 && oldest >= 75)); then
        build=cuda
    elif ((newest < 100)); then
        build=cu126
        ((oldest < 75)) || note="driver $driver does not run CUDA 13; with 580 or newer, this takes a newer cuDNN and cuBLAS"
    elif ((driver >= 570 && oldest >= 75)); then
        # CUDA 12.6 has no code for Blackwell.
        [[ -z $version || $version == 2.11* ]] ||
            fail "torch $version has no build for Blackwell on driver $driver; update it to 580, or unset TORCH_VERSION"
        build=cu128 version=${version:-$LAST_CU128_TORCH}
        note="on driver $driver, Blackwell GPUs run only torch 2.11; with 580 or newer, this takes $GPU_TORCH"
    else
        fail "no build of torch runs all these GPUs on driver $driver; Blackwell needs driver 580 and no GPU older" \
            "than Turing beside it. Name a build in TORCH_BUILD, $or_cpu"
    fi
}

# The second try asks for the driver alone, because drivers before 510 do not know the second field.
list_gpus() {
    local fields
    for fields in driver_version,compute_cap driver_version; do
        nvidia-smi --query-gpu=$fields --format=csv,noheader 2>/dev/null | grep -E '^[0-9]+\.[0-9.]+(, *[0-9.]+)?$' && return
    done
}

before=$(installed_torch)
[[ $build =~ ^(cpu|cuda|cu[0-9]+)?$ ]] || fail "TORCH_BUILD=$build is not known; use cpu, cuda or a name such as cu126"
if [[ $(uname) != Linux ]]; then
    build=default  # the only one, which has no CUDA
elif [[ -n $build ]]; then
    [[ $build != cu128 ]] || version=${version:-$LAST_CU128_TORCH}
elif gpus=$(list_gpus); then
    choose_cuda_build "$gpus"
elif [[ $before == *+cu* ]]; then
    # A login node shares the environment with nodes that have GPUs.
    build=${before#*+} version=${version:-${before%+*}}
    [[ $build != cu13* ]] || build=cuda
else
    build=cpu
    ! type -P nvidia-smi >/dev/null || note="nvidia-smi lists no GPU; to train on other nodes' GPUs, set TORCH_BUILD=cuda"
fi
if [[ $build == cu* ]]; then
    version=${version:-$GPU_TORCH} extras=gpu-kernels${extra:+,$extra}
else
    version=${version:-$CPU_TORCH} extras=$extra
fi

stamp=$venv/installed-${extra:-base}
conda=
[[ $extra == dev ]] && conda=$(type -P micromamba || type -P mamba || type -P conda || true)
wanted="$(cksum < pyproject.toml) $version $build $PWD${conda:+ with an S3 server}"
[[ -f $stamp && $(<"$stamp") == "$wanted $before" ]] && exit 0

if [[ ! -x $venv/bin/pip ]]; then
    for python in ${PYTHON:-python3 python3.12 python3.11} ""; do
        [[ -n $python ]] || fail "Python 3.11 or 3.12 is needed; install one, or set PYTHON"
        "$python" -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null && break
    done
    "$python" -m venv "$venv"
fi
pip() { "$venv/bin/python" -m pip --disable-pip-version-check "$@"; }

echo "installing into $venv, with torch $version ($build build)"
[[ -z $note ]] || echo "note: $note"
if [[ -n $before && $build != default ]] && ! is_wanted_build "$before"; then
    # pip would take a CPU build for the version that was asked for, and the libraries of CUDA 12 and 13 share files.
    rm -f "$venv"/installed-*
    pip uninstall --quiet --yes torch $(pip list --format=freeze | sed -n 's/^\(nvidia[-_][^=]*\)==.*/\1/p')
fi
if [[ $build == cuda || $build == default ]]; then
    pip install --quiet "torch==$version"
else
    # Prefer a build that pip already knows of.
    pip install --quiet "torch==$version+$build" 2>/dev/null ||
        pip install --quiet "torch==$version+$build" --index-url "https://download.pytorch.org/whl/$build"
fi
if [[ $build == cuda && $(installed_torch) != *+cu* ]]; then
    fail "pip took torch $(installed_torch), which has no CUDA; remove the CPU builds from pip's index or find-links" \
        "(pip config list), or set TORCH_BUILD=cu130"
fi
pip install --quiet --editable ".${extras:+[$extras]}"
if [[ -n $conda && ! -x $venv/s3-server/bin/rclone ]]; then
    "$conda" create --quiet --yes --prefix "$(cd "$venv" && pwd)/s3-server" --override-channels --channel conda-forge rclone
fi
echo "$wanted $(installed_torch)" > "$stamp"
