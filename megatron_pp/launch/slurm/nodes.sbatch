# These functions choose the nodes that the ranks of an elastic job (--nodes MIN:MAX) start on. What they learn is kept
# in $logs, which outlives a requeue. `failures` gets a line each time a node is blamed, and `excluded` lists the nodes
# that stay out.
probe_seconds=15 probe_seconds_if_blamed=5 most_probes=4
seconds_to_end_a_step=15 seconds_between_looks=10 failures_to_exclude=2

# This command starts a job step that takes no GPUs. Before SLURM 23.02.5, srun adds the variable's GPUs to --gres=none,
# and then refuses both.
side_step=(env -u SLURM_GPUS_PER_NODE srun --overlap --gres=none --cpus-per-task=1)

# Sets `allocated` and `answering` by asking each node to run a command, since SLURM takes minutes to notice a dead one.
# No node can answer while the controller does not, so silence counts only if the controller answered all the while.
probe_nodes() {
    local probes silent watcher
    answering=
    for ((probes = 0; probes < most_probes; probes++)); do
        allocated=$(ask scontrol show hostnames "$(job_fact %N)")
        while timeout 5 squeue --jobs="$SLURM_JOB_ID"; do sleep 2; done &>/dev/null &
        watcher=$!
        answering+=$'\n'$(
            silent_nodes | grep -xFf <(blamed_nodes) | those_that_answer "$probe_seconds_if_blamed" &
            silent_nodes | grep -vxFf <(blamed_nodes) | those_that_answer "$probe_seconds"
            wait $!
        )
        silent=$(silent_nodes)
        if kill "$watcher" 2>/dev/null || [[ -z $silent ]]; then return; fi
    done
}

# Reads a list of nodes, and prints those that answer. Each gets two tries within $1 seconds.
those_that_answer() {
    xargs -r -P 128 -I {} timeout --signal=KILL "$1" bash -c '"$@" || { sleep 1; "$@"; }' bash \
        "${side_step[@]}" --nodes=1 --ntasks=1 --nodelist={} echo {} 2>/dev/null
}

blamed_nodes() { find "$logs" -name 'blamed.*' | sed 's|.*/blamed\.||'; }
silent_nodes() { grep -vxFf <(echo "$answering"; lines_of excluded) <<<"$allocated"; }

# Places the next start on the nodes that answered the last probe. If they are too few, the script requeues or fails.
choose_nodes() {
    local node nodes
    for node in $(silent_nodes); do say "$node does not answer, and is left out"; done
    mapfile -t nodes < <(grep -vxFf <(echo; lines_of excluded) <<<"$answering" | sort -uV)
    ((${#nodes[@]} >= fewest_nodes)) || ask_for_other_nodes "${#nodes[@]}"
    node_count=${#nodes[@]} node_list=$(IFS=,; echo "${nodes[*]}")
    # With --overlap, the step need not wait for the last one, which a dead node keeps from ending.
    placement=(--overlap --nodes="$node_count" --ntasks="$node_count" --nodelist="$node_list")
}

ask_for_other_nodes() {
    echo "$1" >>"$logs/shortages"
    if (($(lines_of shortages | wc -l) > max_restarts)); then
        echo "error: only $1 of the job's nodes are usable, and it needs $fewest_nodes; submit it again, or lower --nodes" >&2
    else
        requeue "only $1 of the job's nodes are usable, and it needs $fewest_nodes"
    fi
    exit 1
}

# This script dies with its node, and under --no-kill SLURM may then leave the job running, and idle. So the other nodes
# take turns at checking whether SLURM has taken this one from the job, and then requeue it.
start_batch_node_watchers() {
    local others
    mapfile -t others < <(tr , '\n' <<<"$node_list" | grep -vxF "$SLURMD_NODENAME")
    ((${#others[@]})) || return 0
    ask "${side_step[@]}" --job-name=sentry --no-kill --kill-on-bad-exit=0 --wait=0 --input=none \
        --nodes="${#others[@]}" --ntasks="${#others[@]}" --nodelist="$(IFS=,; echo "${others[*]}")" \
        bash -c "$(declare -f watch_batch_node); watch_batch_node $SLURMD_NODENAME $seconds_between_looks" &>/dev/null &
}

watch_batch_node() {
    local list nodes
    sleep $(($2 * SLURM_PROCID))
    until list=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%N) && [[ -n $list ]] &&
        nodes=$(scontrol show hostnames "$list") && ! grep -qxF "$1" <<<"$nodes" &&
        scontrol requeue Incomplete "$SLURM_JOB_ID"; do
        sleep $(($2 * SLURM_STEP_NUM_TASKS))
    done
}

# Waits for the srun whose process id is $1, which would itself wait for a dead node. So once a task has failed, the
# nodes are probed, and srun is killed when the tasks of all live nodes have ended, or some time after the first.
watch_step() {
    local deadline
    while kill -0 "$1" && [[ -z $(failed_nodes) ]]; do sleep 1; done
    if ! kill -0 "$1" && wait "$1"; then return; fi
    deadline=$((SECONDS + seconds_to_end_a_step))
    [[ -e $logs/stop ]] || probe_nodes
    while kill -0 "$1" && ((SECONDS < deadline)) && is_a_task_left; do sleep 1; done
    kill -KILL "$1" && wait "$1"
}

# Prints the nodes whose tasks failed, in that order. Several that failed at once form a list, such as node[1-2].
failed_nodes() { lines_of srun-errors | sed -En 's/^srun: error: ([^ :]+): tasks? [0-9].*/\1/p'; }

is_a_task_left() {
    grep -qvxFf <(echo; lines_of excluded; scontrol show hostnames "$(failed_nodes | paste -sd,)") <<<"$answering"
}

# Excludes the nodes that the ranks found faulty, and those that have been blamed too often.
exclude_bad_nodes() {
    local file node
    for file in "$logs"/faulty.*; do
        [[ -e $file ]] && exclude "${file##*/faulty.}" "$(<"$file")"
    done
    # If no rank could say what went wrong, the first node to fail is the best guess.
    node=$(failed_nodes | head -n 1)
    if ! has_named_a_cause && [[ -n $node && $node != *[][,]* ]]; then
        touch "$logs/blamed.$node"
    fi
    for node in $(blamed_nodes); do
        echo "$node" >>"$logs/failures"
        if (($(lines_of failures | grep -cxF "$node") >= failures_to_exclude)); then
            exclude "$node" "has failed $failures_to_exclude times"
        fi
    done
}

exclude() {
    echo "$1" >>"$logs/excluded"
    say "$1 $2, and stays out of this job"
}
