#!/bin/bash
# demo.sh RPCTOOL FILE: sends FILE to a server over RDMA and back, then measures.
# It runs under cmd/testenv, which names the two devices' addresses.
set -euo pipefail
rpctool=$1 file=$2
host=$GOVERBS_ADDR_B
[[ $host != *:* ]] || host=[$host]
url=rdma://$host:7471
source=(--source "$GOVERBS_ADDR_A")
step() { printf '\n== %s\n' "$*"; }

step "RDMA devices on Linux $(uname -r)"
"$rpctool" devices

step "rpctool serve $url"
exec 3< <(exec "$rpctool" serve "$url" 2>&1)
server=$!
trap 'kill $server 2>/dev/null && wait $server' EXIT
while read -r line <&3; do
	echo "$line"
	[[ $line != "listening on"* ]] || break
done
cat <&3 &

step "rpctool call $url echo < $file ($(wc -c <"$file") bytes)"
sent=$(sha256sum <"$file")
received=$("$rpctool" call "$url" echo "${source[@]}" <"$file" | sha256sum)
echo "sent     sha256 ${sent%% *}"
echo "received sha256 ${received%% *}"
[[ $sent == "$received" ]] || { echo "demo: the file came back changed" >&2; exit 1; }

step "Latency: 64 bytes, one call at a time"
"$rpctool" bench "$url" "${source[@]}" --size 64 --depth 1 --duration 2s

step "Throughput: 1 MiB, four calls at a time"
"$rpctool" bench "$url" "${source[@]}" --size 1M --depth 4 --duration 2s --method sink
