#!/usr/bin/env bash
# A short run of fashion-cnn.yaml on two trainers, one of which is killed on the way.
# `./dev demo` runs it, and passes on its flags.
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

kill_a_trainer() {
  local pid
  until compgen -G "$checkpoints/*/COMMITTED" >/dev/null; do sleep 0.2; done
  sleep 3 # The job gets ahead of its checkpoint, so that there is work to lose.
  for pid in $(descendants $$); do
    if [[ $(readlink "/proc/$pid/exe") == */lockstep-trainer ]]; then
      if [[ -t 2 ]]; then printf '\r\e[K' >&2; fi
      echo "demo: kill -9 $pid, one of the two trainers" >&2
      kill -9 "$pid"
      return
    fi
  done
}

kill_a_trainer &
killer=$!
trap 'kill "$killer" 2>/dev/null || true' EXIT

lockstep run "$examples/fashion-cnn.yaml" --workers 2 --device "$device" \
  --set epochs=3 --set "checkpoint.dir=$checkpoints" "$@"
# After Ctrl-C the checkpoints stay, and the demo resumes from them.
rm -rf "$checkpoints"
