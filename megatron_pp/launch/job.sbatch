set -u
((BASH_VERSINFO[0] >= 5)) || set +u  # an older bash may take an empty array for an unset one
cd "$directory" || exit 1

# The ranks look for `stop` here, and leave `requeue` or `no-restart`.
logs=$log_dir/$SLURM_JOB_ID
export MEGATRON_PP_JOB_DIR=$logs
mkdir -p "$logs" "${mounted_output[@]}" || exit 1  # a container can mount only what exists
rm -f "$logs/stop" "$logs/rendezvous"

# A warning goes by file, as torchrun would kill the workers 30 s after passing a signal on.
trap 'touch "$logs/stop"' USR1 TERM
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

run_python=("$python")
if ((${#wrapper[@]})); then  # which may clear the environment, so it is told what the job cannot do without
    needed=(MEGATRON_PP_JOB_DIR="$logs" TORCH_ELASTIC_SHUTDOWN_TIMEOUT="$TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    run_python=("${wrapper[@]}" env "${needed[@]}" "$python")
fi

# The kernel picks the port, and this job holds it to the end. The server runs on this node with the ranks' Python,
# in a step of its own if only srun can enter their container.
server=("${run_python[@]}" -m megatron_pp.launch.rendezvous_server "$logs/rendezvous")
if ((${#container_options[@]})); then
    container_options+=(--overlap)  # the two steps share this node's cores
    server=(
        srun "${container_options[@]}" --export=ALL --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" "${server[@]}"
    )
fi
trap 'rm -f "$logs"/{rendezvous,attempt,srun-errors}' EXIT
(trap '' USR1 TERM; exec "${server[@]}") &
server_id=$!
until [[ -s $logs/rendezvous ]]; do
    if ! kill -0 "$server_id" 2>/dev/null; then
        echo "error: the job cannot start megatron_pp with $python, for the reason above;" \
            "see --python, --setup, and any --container or --wrapper" >&2
        exit 1
    fi
    sleep 0.2
done
endpoint=$(<"$logs/rendezvous")

# SIGUSR1 would kill torchrun.
on_each_node='trap "" USR1; exec "$@" >>"$MEGATRON_PP_JOB_DIR/$SLURMD_NODENAME.log" 2>&1'
is_running() { [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; }
say() { echo "$(date '+%F %T') $*"; }

node_list=$SLURM_JOB_NODELIST node_count=$SLURM_JOB_NUM_NODES placement=() restarts=0
is_elastic() { ((fewest_nodes)); }
if is_elastic; then choose_nodes; post_sentries; fi

for ((attempt = 0; ; attempt++)); do
    rm -f "$logs/requeue" "$logs/no-restart" "$logs"/blamed.* "$logs"/faulty.*
    echo "$attempt" >"$logs/attempt"
    say "starting on $node_list; each node's log is in $logs"
    torchrun=(
        "${run_python[@]}" -m torch.distributed.run
        --nnodes="$node_count" --nproc-per-node="$processes_per_node"
        --rdzv-backend=c10d --rdzv-endpoint="$endpoint" --rdzv-id="$attempt" --rdzv-conf=is_host=false
    )
    # torchrun reads $ in its workers' arguments as a macro, so each is doubled.
    srun "${container_options[@]}" "${srun_options[@]}" "${placement[@]}" \
        --export=ALL --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 \
        bash -c "$on_each_node" bash "${torchrun[@]}" -m megatron_pp train "${arguments[@]//\$/\$\$}" \
        2> >(trap '' USR1 TERM; tee "$logs/srun-errors" >&2) &
    step=$!
    if is_elastic; then watch_step "$step"; fi 2>/dev/null  # bash would print the whole command of a killed srun
    while kill -0 "$step" 2>/dev/null; do wait "$step"; done  # a trapped signal ends a wait early
    wait "$step"
    status=$?

    if ((status == 0)); then
        # scancel also ends in a save, and a requeue would bring the cancelled job back.
        if [[ -e $logs/requeue ]] && is_running; then
            say "saved; requeueing"
            scontrol requeue "$SLURM_JOB_ID" || exit 1
            if is_elastic; then keep_excluded_nodes_out; fi
        fi
        exit 0
    fi
    say "ended with status $status"
    for log in "$logs"/*.log; do grep -H '^error: ' "$log" | tail -n 1; done
    if [[ -e $logs/no-restart ]] || ! is_running; then
        exit "$status"
    fi
    if is_elastic; then
        count_before=$node_count
        judge_nodes
        choose_nodes
        ((node_count < count_before)) && continue  # no restart is spent, as this can happen only so often
    fi
    ((restarts++ < max_restarts)) || exit "$status"
    echo "restart $restarts of $max_restarts"
done
