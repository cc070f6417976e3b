# These functions ask SLURM's controller about the job, and requeue it. The controller may be busy or down for a while,
# which must not end a chain of jobs.
most_tries=360 longest_pause=10 most_unsaved_requeues=3 has_requeued=0

say() { echo "$(date '+%F %T') $*"; }
lines_of() { cat "$logs/$1" 2>/dev/null; }

# Repeats a command of SLURM for about an hour, until it works or fails with a permanent error.
ask() {
    local error_text tries=0
    until { error_text=$("$@" 2>&1 >&3); } 3>&1; do
        if [[ $error_text =~ $permanent_errors ]] || ((++tries == most_tries)) || ! kill -0 $$ 2>/dev/null; then
            say "$1 failed: $error_text" >&2
            return 1
        fi
        ((tries > 1)) || say "$1 failed, and is tried again: $error_text" >&2
        sleep $((tries < longest_pause ? tries : longest_pause))
    done
}

job_fact() { ask squeue --noheader --jobs="$SLURM_JOB_ID" --format="$1"; }

# Succeeds if the job is running or suspended. It is assumed to be if the controller cannot be asked.
is_running() {
    local state
    state=$(job_fact %T) || return 0
    [[ $state == RUNNING || $state == SUSPENDED ]]
}

# Succeeds if the time limit ended the job. Only this reason tells that from scancel.
has_timed_out() { [[ $(job_fact %r) == TimeLimit ]]; }

# Requeues the job for the reason $1, unless it was cancelled. With `Incomplete`, the controller itself skips a job that
# no longer runs.
requeue() {
    ((has_requeued)) && return
    is_running || has_timed_out || return 0
    has_requeued=1
    say "$1; requeueing"
    if ! ask scontrol requeue Incomplete "$SLURM_JOB_ID" || { has_timed_out && ! ask scontrol requeue "$SLURM_JOB_ID"; }; then
        echo "error: SLURM did not requeue the job; submit it again to resume" >&2
        return 1
    fi
    keep_excluded_nodes_out
}

# Requeues a job whose time is up before its ranks have saved, but only a few times in a row. The count starts again at
# a requeue that follows a save.
requeue_unsaved() {
    ((has_requeued)) && return
    if (($(lines_of unsaved | wc -l) >= most_unsaved_requeues)); then
        echo "error: $1, as in the $most_unsaved_requeues allocations before; raise --warn-seconds or --time" >&2
        return 1
    fi
    echo "$1" >>"$logs/unsaved"
    requeue "$1"
}

# Adds the excluded nodes to the job's own list of them, which SLURM lets be changed only once the job is pending again.
keep_excluded_nodes_out() {
    local earlier
    [[ -s $logs/excluded ]] || return 0
    earlier=$(job_fact %x)
    ask scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="${earlier:+$earlier,}$(lines_of excluded | paste -sd,)" || true
}
