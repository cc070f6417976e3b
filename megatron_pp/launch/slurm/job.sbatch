set -u
((BASH_VERSINFO[0] >= 5)) || set +u  # an older bash may take an empty array for an unset one
cd "$directory" || exit 1

# The script and the ranks talk through marker files in this folder. The ranks look for `stop`, and leave `requeue` or
# `no-restart`.
logs=$log_dir/$SLURM_JOB_ID
export MEGATRON_PP_JOB_DIR=$logs
mkdir -p "$logs" "${mounted_output[@]}" || exit 1  # a container can mount only what exists
rm -f "$logs/stop"
trap 'rm -f "$logs"/{address.*,srun-errors}' EXIT

# The signal before the time limit becomes a file, which reaches the ranks in any container, and also while they start.
trap ': >"$logs/stop"' USR1 HUP
# At the time limit, SLURM sends SIGTERM, and SIGKILL only some seconds later.
trap ': >"$logs/stop"; if has_timed_out; then requeue_unsaved "the time limit came before the ranks had ended"; fi' TERM

run_python=("$python")
if ((${#wrapper[@]})); then  # a wrapper may clear the environment, so the job's folder is set again inside it
    run_python=("${wrapper[@]}" env MEGATRON_PP_JOB_DIR="$logs" "$python")
fi

# Each node runs this command. It ignores SIGUSR1, which would kill a rank that is still starting.
on_each_node='trap "" USR1
exec "$@" --node-rank="$SLURM_NODEID" --node-name="$SLURMD_NODENAME" >>"$MEGATRON_PP_JOB_DIR/$SLURMD_NODENAME.log" 2>&1'

error_count() { cat "$logs"/*.log 2>/dev/null | grep -c '^error: '; }
has_named_a_cause() { (($(error_count) > errors_before)); }
srun_missed_the_controller() { grep -qE 'Unable to (confirm allocation|contact slurm controller)' "$logs/srun-errors"; }

# Succeeds if the job's Python cannot import the trainer, and so torch, on this node. The import runs in a job step of
# its own if only srun can enter the container. srun itself never exits with 99.
python_is_broken() {
    local command=(bash -c '"$@" || exit 99' bash "${run_python[@]}" -c 'import megatron_pp.lm_trainer')
    if ((${#container_options[@]})); then
        command=(
            srun "${container_options[@]}" --overlap --export=ALL --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME"
            "${command[@]}"
        )
    fi
    "${command[@]}"
    (($? == 99))
}

node_list=$SLURM_JOB_NODELIST node_count=$SLURM_JOB_NUM_NODES placement=() restarts=0
is_elastic() { ((fewest_nodes)); }
if is_elastic; then probe_nodes; choose_nodes; start_batch_node_watchers; fi

# Each round starts the ranks, and then finishes, requeues, gives up or restarts.
for ((attempt = 0; ; attempt++)); do
    rm -f "$logs"/{requeue,no-restart,srun-errors} "$logs"/{blamed,faulty,address}.*
    say "starting on $node_list; each node's log is in $logs"
    errors_before=$(error_count)
    launcher=(
        "${run_python[@]}" -m megatron_pp.launch.launcher --nodes="$node_count" --nproc-per-node="$processes_per_node"
        --address-file="$(mktemp "$logs/address.XXXXXX")" --restart-count="$attempt"
    )
    srun "${container_options[@]}" "${srun_options[@]}" "${placement[@]}" \
        --export=ALL --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 \
        bash -c "$on_each_node" bash "${launcher[@]}" train "${arguments[@]}" \
        2> >(trap '' USR1 TERM HUP; tee "$logs/srun-errors" >&2) &
    step=$!
    if is_elastic; then watch_step "$step"; fi 2>/dev/null  # bash would print the whole command of a killed srun
    while kill -0 "$step" 2>/dev/null; do wait "$step"; done  # a trapped signal ends a wait early
    wait "$step"
    status=$?

    if [[ -e $logs/requeue ]]; then
        rm -f "$logs/unsaved"
        requeue saved
        exit
    fi
    ((status)) || exit 0
    say "ended with status $status"
    for log in "$logs"/*.log; do grep -sH '^error: ' "$log" | tail -n 1; done
    [[ -e $logs/no-restart ]] && exit "$status"
    is_running || has_timed_out || exit "$status"

    is_free=0  # a free restart does not count towards max_restarts
    if srun_missed_the_controller && ! has_named_a_cause; then
        ((attempt < most_tries)) && is_free=1
        sleep "$longest_pause"
    elif ((attempt == 0)) && ! has_named_a_cause && [[ ! -e $logs/stop ]] && python_is_broken; then
        echo "error: the job cannot start megatron_pp with $python, for the reason above;" \
            "see --python, --setup, and any --container or --wrapper" >&2
        exit 1
    elif is_elastic; then
        count_before=$node_count
        exclude_bad_nodes
        [[ -e $logs/stop ]] || choose_nodes
        ((node_count < count_before)) && is_free=1  # the job can shrink only a few times
    fi
    if [[ -e $logs/stop ]]; then  # a restart would not reach a save in the time that is left
        requeue_unsaved "the ranks failed after the warning"
        exit "$status"
    fi
    ((is_free)) && continue
    ((restarts++ < max_restarts)) || exit "$status"
    echo "restart $restarts of $max_restarts"
done
