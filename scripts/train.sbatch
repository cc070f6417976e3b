#!/bin/bash
# Trains a recipe on the nodes that sbatch grants, and saves and requeues five minutes before the time limit.
# Submit it from an environment that has megatron-pp. Its arguments go to `megatron-pp slurm`, so --setup, --srun
# and --container go after the script's name, and options of sbatch before it.
#
#   sbatch --nodes=4 --gpus-per-node=8 --cpus-per-task=32 --mem=0 --time=4:00:00 scripts/train.sbatch RECIPE [key=value ...]
#
#SBATCH --job-name=megatron-pp
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
#SBATCH --requeue

trap '' USR1  # until the job's own trap is set
for argument; do  # the job's script takes an override that has a login or a signature from such a variable
    key=${argument%%=*}
    key=${key^^}
    [[ $argument == [^-]*=*://* ]] && export "MEGATRON_PP_URL_${key//[^A-Z0-9]/_}=${argument#*=}"
done
granted=(--nodes="$SLURM_JOB_NUM_NODES" ${SLURM_GPUS_ON_NODE:+--gpus-per-node="$SLURM_GPUS_ON_NODE"} --default-memory)
job=$(megatron-pp slurm "${granted[@]}" "$@") || exit
eval "$job"
