#!/usr/bin/env bash
# Checks and profiles the GPU path within ten minutes and without a network; --help lists its options.
# It uses PYTHON, else .venv, else python3. Wheels in WHEELS (default: wheels/) are unpacked into a temporary folder,
# and nothing is installed. See docs/reference/gpu.md.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$([[ -x $root/.venv/bin/python ]] && echo "$root/.venv/bin/python" || echo python3)}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

shopt -s nullglob
for wheel in "${WHEELS:-$root/wheels}"/*.whl; do
    "$python" -m zipfile --extract "$wheel" "$scratch"
done
export HF_HUB_OFFLINE=1 PYTHONPATH=$root:$scratch${PYTHONPATH:+:$PYTHONPATH}

"$python" - <<'PYTHON'
import sys

try:
    import megatron_pp
except ImportError as error:
    sys.exit(f"error: {sys.executable} cannot import {error.name or error}; bring its wheel along, or set PYTHON")
PYTHON
"$python" "$root/scripts/gpu_check.py" "$@"
