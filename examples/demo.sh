#!/usr/bin/env bash
# Two short runs on two processes, one of which is killed each time: first an unchanged script for
# torchrun, then fashion-cnn.yaml. `./dev demo` runs this, and passes its flags on to the second.
set -euo pipefail

examples=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
checkpoints=$examples/checkpoints/demo

# Each trainer needs a GPU of its own.
device=cpu
if nvidia-smi -L &>/dev/null && python -c 'import sys, torch; sys.exit(torch.cuda.device_count() < 2)'; then
  device=cuda
fi

descendants() {
  local child children=()
  read -ra children <<<"$(cat /proc/"$1"/task/*/children 2>/dev/null)"
  for child in "${children[@]}"; do
    echo "$child"
    descendants "$child"
  done
}

# Kills the youngest process whose command line holds $2, some time after a file matches $1.
kill_one() {
  local pid victim
  until compgen -G "$1" >/dev/null; do sleep 0.2; done
  sleep 3 # The job gets ahead of what it has on disk, so that there is work to lose.
  for pid in $(descendants $$); do
    if grep -qsaF -- "$2" "/proc/$pid/cmdline" && [[ $(readlink "/proc/$pid/exe") != */grep ]]; then
      victim=$pid
    fi
  done
  if [[ -t 2 ]]; then printf '\r\e[K' >&2; fi
  echo "demo: kill -9 $victim, one of the two processes" >&2
  kill -9 "$victim"
}

scratch=$(mktemp -d)
trap 'kill "${killer:-}" 2>/dev/null || true; rm -rf "$scratch"' EXIT

echo "demo: an unchanged DDP script, first under torchrun and then under Lockstep" >&2
script=(--nproc-per-node 2 "$examples/textbook_ddp.py" 200)
(
  export OMP_NUM_THREADS=1
  [[ $device == cuda ]] || export CUDA_VISIBLE_DEVICES=
  torchrun --standalone "${script[@]}" "$scratch/torchrun.pt"
  kill_one "$scratch/snapshots-*/*" --template &
  lockstep run --snapshots --set "checkpoint.dir=$scratch" --set checkpoint.every_steps=1000000 \
    "${script[@]}" "$scratch/lockstep.pt"
)
python - "$scratch"/{torchrun,lockstep}.pt <<'PYTHON'
import sys, torch
torch.testing.assert_close(*map(torch.load, sys.argv[1:]), rtol=0, atol=0)
print("demo: the two runs have ended on the same bits", file=sys.stderr)
PYTHON

echo "demo: a job that has handed over its loop, whose other trainer does not even restart" >&2
kill_one "$checkpoints/*/COMMITTED" lockstep-trainer &
killer=$!
lockstep run "$examples/fashion-cnn.yaml" --workers 2 --device "$device" \
  --set epochs=3 --set "checkpoint.dir=$checkpoints" "$@"
# After Ctrl-C the checkpoints stay, and the demo resumes from them.
rm -rf "$checkpoints"
