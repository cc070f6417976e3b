#!/usr/bin/env bash
# Rehearses the GPU path without a card, in an environment of its own with a CUDA build of torch (5.5 GB).
#
#   scripts/gpu_rehearsal.sh [--short] [--detail] [CASE ...]   generates, builds and counts; --help lists the rest
#   scripts/gpu_rehearsal.sh --tests [PYTEST ARGUMENTS]        our kernels' values, and the rehearsal's own tests
#
# COMMIT=REV counts the package as it was at that commit.
set -euo pipefail
cd "$(dirname "$0")/.."

# The rehearsal drives Inductor through private names, so it is tied to one release.
VENV=.venv-rehearsal TORCH_VERSION=2.14.1 TORCH_BUILD=cuda scripts/setup.sh rehearsal
python=$PWD/.venv-rehearsal/bin/python
export CUDA_VISIBLE_DEVICES= PYTHONPATH=$PWD/scripts

if [[ ${1:-} == --tests ]]; then
    # Triton chooses between its compiler and its interpreter when it is imported.
    TRITON_INTERPRET=1 "$python" -m pytest tests/rehearsal/test_triton_values.py tests/rehearsal/test_triton_update.py "${@:2}"
    exec "$python" -m pytest tests/rehearsal/test_faults.py tests/kernels/test_fake_cuda.py "${@:2}"
fi
if [[ -n ${COMMIT:-} ]]; then
    earlier=$(mktemp -d)
    trap 'rm -rf "$earlier"' EXIT
    git archive "$COMMIT" megatron_pp recipes | tar -x -C "$earlier"
    PYTHONPATH=$earlier:$PYTHONPATH
fi
"$python" -P -m rehearsal "$@"
