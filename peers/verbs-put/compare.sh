#!/usr/bin/env bash
# Times one stream of RDMA writes with ib_write_bw and with Plait in turn, and prints MB/s.
# It needs perftest, ss and build/plait. On soft-RoCE: .ci/rdma-vm peers/verbs-put/compare.sh
set -euo pipefail
device=${1:-rxe0} rounds=${2:-5} port=18515
plait=$(dirname "$0")/../../build/plait

for ((round = 0; round < rounds; round++)); do
	for size in 65536 1048576; do
		count=$(((32 << 20) / size))
		peer=(timeout 60 ib_write_bw -d "$device" -s "$size" -n "$count" -F -N -p "$((++port))")
		"${peer[@]}" >/dev/null &
		until [[ $(ss -Hltn sport = ":$port") ]]; do kill -0 $! && sleep 0.1 || exit; done
		"${peer[@]}" 127.0.0.1 | awk -v size="$size" '$1 == size { print "ib_write_bw", size, $5 * size }'
		wait $!
		PLAIT_NICS=$device "$plait" run -n 2 -- "$plait" bench put --device host --transport verbs --sizes "$size" --iters 1 --calls "$count" --json 2>/dev/null |
			sed -n 's/.*"bytes":\([0-9]*\).*"median_us":\([0-9.]*\),"op":"oneway".*/\1 \2/p' | awk '{ print "Plait", $1, $1 / $2 }'
	done
done | sort
