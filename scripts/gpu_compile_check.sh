#!/usr/bin/env bash
# Checks the GPU path without a GPU, in an environment of its own with a CUDA build of torch and the `gpu` extra.
#
#   scripts/gpu_compile_check.sh [--short]                   the next three in turn
#   scripts/gpu_compile_check.sh [--detail] CASE ...         generates, builds and counts a step; --help lists the rest
#   scripts/gpu_compile_check.sh --experts [ARGUMENTS]       builds the experts' candidates, in Triton and QuACK
#   scripts/gpu_compile_check.sh --attention [ARGUMENTS]     builds FlashAttention 4 and fla, and counts attention's workspace
#   scripts/gpu_compile_check.sh --tests [PYTEST ARGUMENTS]  our kernels' values, the short cases, and injected faults
#
# COMMIT=REV counts the steps of the package as it was at that commit, with that commit's own check and cases.
set -euo pipefail
cd "$(dirname "$0")/.."

# The check drives Inductor through private names, so it is tied to one release.
VENV=.venv-compile-check TORCH_VERSION=2.14.1 TORCH_BUILD=cuda scripts/setup.sh compile-check
python=$PWD/.venv-compile-check/bin/python
# Inductor only generates code here, so it needs no pool of processes that compile.
export CUDA_VISIBLE_DEVICES= TORCHINDUCTOR_COMPILE_THREADS=1 PYTHONPATH=$PWD/scripts

case ${1:-} in
--tests)
    # Triton chooses between its compiler and its interpreter when it is imported.
    TRITON_INTERPRET=1 "$python" -m pytest tests/gpu_compile_check/test_triton_*.py tests/gpu_compile_check/test_fla_values.py "${@:2}"
    exec "$python" -m pytest tests/gpu_compile_check/test_{faults,quack_calls,flash4_settings}.py \
        tests/kernels/test_fake_cuda.py "${@:2}"
    ;;
--experts) exec "$python" -P -m gpu_compile_check.candidate_builds "${@:2}" ;;
--attention) exec "$python" -P -m gpu_compile_check.attention_builds "${@:2}" ;;
esac
checks=(gpu_compile_check)
if [[ -n ${COMMIT:-} ]]; then
    earlier=$(mktemp -d)
    trap 'rm -rf "$earlier"' EXIT
    # In earlier commits, the check's folder is scripts/rehearsal.
    folder=$(git ls-tree --name-only "$COMMIT" scripts/gpu_compile_check scripts/rehearsal)
    [[ -n $folder ]] || { echo "error: COMMIT=$COMMIT does not have this check yet; name a later commit" >&2; exit 2; }
    git archive "$COMMIT" megatron_pp recipes "$folder" | tar -x -C "$earlier"
    PYTHONPATH=$earlier:$earlier/scripts
    checks=("${folder#scripts/}")
fi
[[ -n ${COMMIT:-} || ! $* =~ ^(--short)?$ ]] || checks+=(gpu_compile_check.candidate_builds gpu_compile_check.attention_builds)
status=0
for check in "${checks[@]}"; do
    "$python" -P -m "$check" "$@" || status=$?
done
exit $status
