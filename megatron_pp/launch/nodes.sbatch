# For --nodes MIN:MAX: which of the allocation's nodes the ranks start on. What is learnt of nodes is kept in $logs,
# which outlives a requeue: `failures` has a line each time a node was blamed, and `excluded` those that stay out.
probe_seconds=15 seconds_to_end_a_step=15 seconds_between_looks=10 failures_to_exclude=2

lines_of() { cat "$logs/$1" 2>/dev/null; }
error_count() { cat "$logs"/*.log 2>/dev/null | grep -c '^error: '; }

# SLURM takes minutes to notice a dead node, so each is asked to run a command. Returns only if enough of them do.
choose_nodes() {
    local allocated node nodes
    allocated=$(scontrol show hostnames "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%N)")
    mapfile -t nodes < <(
        grep -vxFf <(lines_of excluded) <<<"$allocated" |
            xargs -r -P 128 -I NODE timeout --signal=KILL "$probe_seconds" \
                srun --overlap --nodes=1 --ntasks=1 --cpus-per-task=1 --gres=none --nodelist=NODE echo NODE 2>/dev/null |
            sort -V
    )
    for node in $(grep -vxFf <(printf '%s\n' "${nodes[@]}"; lines_of excluded) <<<"$allocated"); do
        say "$node does not answer, and is left out"
    done
    ((${#nodes[@]} >= fewest_nodes)) || ask_for_other_nodes "${#nodes[@]}"
    node_count=${#nodes[@]} node_list=$(IFS=,; echo "${nodes[*]}") errors_before=$(error_count)
    # With --overlap, the step need not wait for the last one, which a dead node keeps from ending.
    placement=(--overlap --nodes="$node_count" --ntasks="$node_count" --nodelist="$node_list")
}

ask_for_other_nodes() {
    is_running || exit 1
    echo "$1" >>"$logs/shortages"
    if (($(lines_of shortages | wc -l) > max_restarts)); then
        echo "error: only $1 of the job's nodes are fit, and it needs $fewest_nodes; submit it again, or lower --nodes" >&2
        exit 1
    fi
    say "only $1 of the job's nodes are fit, and it needs $fewest_nodes; requeueing"
    scontrol requeue "$SLURM_JOB_ID" && keep_excluded_nodes_out
    exit 1
}

# SLURM lets this be changed only once the job is pending again.
keep_excluded_nodes_out() {
    local earlier
    [[ -s $logs/excluded ]] || return 0
    earlier=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%x)
    scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="${earlier:+$earlier,}$(lines_of excluded | paste -sd,)"
}

# This script dies with its node, and under --no-kill SLURM may then leave the job running, and idle. So the other nodes
# take turns at looking whether SLURM has taken this one from the job.
post_sentries() {
    local others
    mapfile -t others < <(tr , '\n' <<<"$node_list" | grep -vxF "$SLURMD_NODENAME")
    ((${#others[@]})) || return 0
    srun --job-name=sentry --overlap --no-kill --kill-on-bad-exit=0 --wait=0 --input=none --gres=none --cpus-per-task=1 \
        --nodes="${#others[@]}" --ntasks="${#others[@]}" --nodelist="$(IFS=,; echo "${others[*]}")" \
        bash -c "$(declare -f stand_sentry); stand_sentry $SLURMD_NODENAME $seconds_between_looks" &>/dev/null &
}

stand_sentry() {
    local list nodes
    sleep $(($2 * SLURM_PROCID))
    until list=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%N) && [[ -n $list ]] &&
        nodes=$(scontrol show hostnames "$list") && ! grep -qxF "$1" <<<"$nodes" && scontrol requeue "$SLURM_JOB_ID"; do
        sleep $(($2 * SLURM_STEP_NUM_TASKS))
    done
}

# srun waits for word from a dead node, so it is ended some time after the first of its tasks has failed.
watch_step() {
    local deadline=
    while kill -0 "$1"; do
        sleep 1
        if [[ -z $deadline && ! -e $logs/stop && -n $(failed_nodes) ]]; then
            deadline=$((SECONDS + seconds_to_end_a_step))
        elif [[ -n $deadline ]] && ((SECONDS > deadline)); then
            kill -KILL "$1" && wait "$1"
        fi
    done
}

# In the order in which their tasks ended. Several that ended at once are a list, such as node[1-2].
failed_nodes() { lines_of srun-errors | sed -En 's/^srun: error: ([^ :]+): tasks? [0-9].*/\1/p'; }

judge_nodes() {
    local file node
    for file in "$logs"/faulty.*; do
        [[ -e $file ]] && exclude "${file##*/faulty.}" "computes wrongly"
    done
    # If no rank could say what went wrong, the first node to fail is the best guess.
    node=$(failed_nodes | head -n 1)
    if (($(error_count) == errors_before)) && [[ -n $node && $node != *[][,]* ]]; then
        touch "$logs/blamed.$node"
    fi
    for file in "$logs"/blamed.*; do
        [[ -e $file ]] || continue
        node=${file##*/blamed.}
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
