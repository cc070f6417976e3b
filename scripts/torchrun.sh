#!/usr/bin/env bash
# Trains a recipe with bounded restarts, and time to save on a signal. Several nodes meet through torchrun. One node
# does without it, since torchrun's rendezvous is open to the whole network.
#
#   scripts/torchrun.sh RECIPE [key=value ...]
#
#   NPROC_PER_NODE  ranks on this node (default: one for each GPU, or 1)
#   MAX_RESTARTS    after failures (default: 3)
#   NNODES          nodes, each of which runs the same command (default: 1), or MIN:MAX to outlive the loss of some
#   RDZV_ENDPOINT   for several nodes: HOST:PORT, on one of them, which the job cannot lose
#   RDZV_CONF       more of torchrun's --rdzv-conf, such as is_host=false
set -euo pipefail
(($#)) || { echo "usage: $0 RECIPE [key=value ...]" >&2; exit 2; }

processes=${NPROC_PER_NODE:-$(python -c 'import torch; print(torch.cuda.device_count() or 1)')}
if [[ ${NNODES:-1} == 1 ]]; then
    exec python -m megatron_pp.launch.launcher --nproc-per-node="$processes" --max-restarts="${MAX_RESTARTS:-3}" train "$@"
fi

rendezvous=(--nnodes="$NNODES" --rdzv-backend=c10d --rdzv-endpoint="${RDZV_ENDPOINT:?set it to HOST:PORT}")
# Once MIN nodes have met, the others get this long to come.
rendezvous+=(--rdzv-conf="last_call_timeout=15${RDZV_CONF:+,$RDZV_CONF}")
# Otherwise torchrun opens another store on every address, and keeps to it also once its node is lost.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}
# torchrun reads $ in its workers' arguments as a macro, so each is doubled.
exec torchrun "${rendezvous[@]}" --nproc-per-node="$processes" --max-restarts="${MAX_RESTARTS:-3}" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 -m megatron_pp train "${@//\$/\$\$}"
