#!/usr/bin/env bash
# Starts Ray on the job's nodes, and trains on all of their GPUs. With `lacuna` on the PATH:
#   sbatch --nodes=4 slurm.sh train /shared/runs/mine [KEY=VALUE…]
# Five minutes before its time is up the run saves. The same line again goes on.
#SBATCH --job-name=lacuna
#SBATCH --exclusive
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@300
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=$(getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 { print $1 }')
gpus=${SLURM_GPUS_ON_NODE:-0}
# A token keeps the cluster's other users out.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0

start() {
  srun --nodes=1 --ntasks=1 --overlap --cpus-per-task="$SLURM_CPUS_ON_NODE" --nodelist="$1" \
    ray start --block --num-cpus="$SLURM_CPUS_ON_NODE" --num-gpus="$gpus" "${@:2}" &
}

start "${nodes[0]}" --head --node-ip-address="$head" --port=6379 --include-dashboard=false
for _ in {1..120}; do
  [[ -n $(ss -Hltn 'sport = :6379') ]] && break
  sleep 1
done
for node in "${nodes[@]:1}"; do
  start "$node" --address="$head:6379"
done

# `exec`, so that Slurm's signal reaches the command. Without GPUs, each node is one worker.
exec lacuna "$@" cluster.address="$head:6379" cluster.start_timeout=300 \
  cluster.workers=$((${#nodes[@]} * (gpus > 0 ? gpus : 1)))
