#!/usr/bin/env bash
# make cluster-check: a scheduler, two workers and the client, each in its own network namespace. Only the client can
# access the work directory. One worker is disconnected during `encode`, and the scores must still match a local run.
# It needs root on Linux, and iproute2. The test network is isolated from all other networks.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
scratch_directory=$(mktemp -d)
namespace_prefix=vocfv$$
subnet=10.77.0
hosts=(scheduler worker1 worker2 client)
scheduler_address=tcp://$subnet.1:8786

clean_up() {
  for host in "${hosts[@]}" switch; do
    ip netns pids "$namespace_prefix-$host" | xargs --no-run-if-empty kill -KILL
    ip netns delete "$namespace_prefix-$host"
  done
  rm -rf "$scratch_directory"
}
trap clean_up EXIT
cd "$scratch_directory"
mkdir work

ip netns add "$namespace_prefix-switch"
ip -n "$namespace_prefix-switch" link add switch up type bridge
for host_index in "${!hosts[@]}"; do
  host=${hosts[host_index]}
  ip netns add "$namespace_prefix-$host"
  ip -n "$namespace_prefix-switch" link add "$host" up master switch type veth peer name eth0 netns "$namespace_prefix-$host"
  ip -n "$namespace_prefix-$host" address add "$subnet.$((host_index + 1))/24" dev eth0
  ip -n "$namespace_prefix-$host" link set eth0 up
  ip -n "$namespace_prefix-$host" link set lo up
done

# Usage: start_dask HOST DASK_ARGUMENTS...
# `ip netns exec` also creates a mount namespace, so an empty tmpfs can hide the client's work directory.
start_dask() {
  ip netns exec "$namespace_prefix-$1" bash -c 'mount -t tmpfs none work && exec "$@"' - \
    "$python" -m dask "${@:2}" --interface eth0 --no-dashboard &>"$1.log" &
  disown
}
start_dask scheduler scheduler
start_dask worker1 worker "$scheduler_address" --nthreads 1
start_dask worker2 worker "$scheduler_address" --nthreads 1

"$python" -c 'from pathlib import Path; from voc_fv.datasets.demo import write_demo_set; write_demo_set(Path("images"))'
run_command=("$python" -m voc_fv run demo --data images --device cpu --set image.min_side=400)
"${run_command[@]}" --work local &>/dev/null
timeout 60 sh -c 'until [ "$(grep -c "Register worker" scheduler.log)" -ge 2 ]; do sleep 0.2; done'

timeout 600 ip netns exec "$namespace_prefix-client" "${run_command[@]}" --work work --scheduler "$scheduler_address" >/dev/null &
client_pid=$!
timeout 300 sh -c 'until [ -e work/encodings-trainval.h5.partial ]; do sleep 0.05; done'
sleep 1
[[ ! -e work/encodings-test.h5 ]] || { echo "The encoding finished before worker2 was disconnected." && exit 1; }
ip -n "$namespace_prefix-switch" link set worker2 nomaster  # its packets are now dropped silently
disconnect_time=$SECONDS
wait $client_pid
grep --quiet "Remove worker.*$subnet.3" scheduler.log

"$python" - "$((SECONDS - disconnect_time))" <<'END'
import sys, h5py, numpy as np
local_scores = h5py.File("local/scores.h5")["scores"][()]
cluster_scores = h5py.File("work/scores.h5")["scores"][()]
max_difference = np.abs(local_scores - cluster_scores).max()
print(f"The run finished {sys.argv[1]} s after the disconnection.")
print(f"Its scores differ from those of a local run by at most {max_difference:.1e}.")
sys.exit(0 if max_difference < 1e-3 else 1)
END
