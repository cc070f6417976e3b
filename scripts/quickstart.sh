#!/usr/bin/env bash
# Installs everything, then trains recipes/tiny.py on two pipeline stages. Arguments are overrides.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh

# NCCL cannot put two ranks on one GPU, so a machine with a single GPU runs this demonstration on its CPU.
if [[ $(nvidia-smi -L 2>/dev/null | grep -c '^GPU' || true) == 1 ]]; then
    export CUDA_VISIBLE_DEVICES=
fi
export PATH=$PWD/.venv/bin:$PATH NNODES=1 NPROC_PER_NODE=2 MAX_RESTARTS=0
exec scripts/torchrun.sh recipes/tiny.py model_cfg.parallel.pp=2 "$@"
