#!/usr/bin/env bash
# Installs the committed tree into a fresh environment, as a wheel and then from its git URL.
# Each must train built-in recipes outside the checkout. TORCH chooses the torch to install.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv venv
source venv/bin/activate
pip() { python -m pip --quiet --disable-pip-version-check "$@"; }
pip install "${TORCH:-torch==2.13.0}"

trains() {
    mkdir "$1" && cd "$1"
    local short=(model_cfg.compile=None trainer_cfg.train_iters=3 trainer_cfg.eval_iters=1 data_cfg.seq_len=32)
    megatron-pp train tiny_moe_lora "${short[@]}" | tail -n 2
    torchrun --standalone --nproc-per-node 2 -m megatron_pp train tiny model_cfg.parallel.pp=2 "${short[@]}" | tail -n 2
    test -f runs/tiny_moe_lora-*/checkpoints/step_3/manifest.json
    test -f runs/tiny-*/checkpoints/step_3/manifest.json
    megatron-pp slurm tiny --nodes 2 | bash -n
    cd ..
    echo "$1: trains"
}

commit=$(git -C "$checkout" rev-parse HEAD)
mkdir source && git -C "$checkout" archive "$commit" | tar -x -C source
pip wheel --no-deps ./source
rm -rf source
pip install megatron_pp-*.whl
trains wheel

pip uninstall --yes megatron_pp
pip install "git+file://$checkout@$commit"
trains git
