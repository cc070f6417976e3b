#!/usr/bin/env bash
# Checks and profiles the GPU path in calls of ten minutes, without a network; --help lists its options.
# It uses PYTHON, else .venv, else python3. Wheels in WHEELS (default: wheels/) are unpacked into a temporary folder,
# and nothing is installed. See docs/reference/gpu_check.md.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$([[ -x $root/.venv/bin/python ]] && echo "$root/.venv/bin/python" || echo python3)}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

shopt -s nullglob
for wheel in "${WHEELS:-$root/wheels}"/*.whl; do
    "$python" -m zipfile --extract "$wheel" "$scratch"
done
export HF_HUB_OFFLINE=1 PYTHONPATH=$root:$root/scripts:$scratch${PYTHONPATH:+:$PYTHONPATH}
"$python" -P -m gpu_check "$@"
