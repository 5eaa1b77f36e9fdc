package main

import "slices"

var once = []string{"-benchtime", "1x"}

var suites = []suite{
	{name: "mlx5", pkg: "internal/provider/mlx5", pattern: "PostPoll|Libmlx5", flags: []string{"-benchtime", "2000000x"}},
	{name: "mlx5-cgo", pkg: "bench/mlx5cgo", pattern: "Cgo", flags: []string{"-benchtime", "2000000x"}},
	{name: "shmipc", pkg: "shmipc", pattern: "RoundTrip|32Goroutines|InPlace", flags: []string{"-benchtime", "200ms"}},
	{name: "shmipc-one-core", pkg: "shmipc", pattern: "RoundTrip/shmipc|RoundTrip/socket", flags: []string{"-benchtime", "200ms", "-exec", "taskset -c 0"}},
	{name: "shmipc-idle", pkg: "shmipc", pattern: "Idle", flags: once},
	{name: "rpc-layer", pkg: "rpc", pattern: "Layer|Reply", flags: []string{"-benchtime", "200ms", "-cpu", "1"}},
	{name: "rpc-mlx5", pkg: "rpc", pattern: "WholeCall", flags: []string{"-benchtime", "100000x", "-cpu", "1"}},
	{name: "rpc-shm", pkg: "rpc", pattern: "Shm", flags: []string{"-benchtime", "200ms"}},
	{name: "grpcbridge", pkg: "rpc/grpcbridge", pattern: "Stub", flags: []string{"-benchtime", "200ms"}},
	{name: "ucx", pkg: "bench/ucx", pattern: ".", flags: once},
	{name: "ring", pkg: "ringbuf", pattern: "HandOff", flags: []string{"-benchtime", "200ms"}},
	{name: "udp-capture", pkg: "ringbuf/capture/spead", pattern: "LosslessRate", flags: once},
	{name: "vdif", pkg: "ringbuf/capture/vdif", pattern: "Placing", flags: []string{"-benchtime", "10x"}},
	{name: "ring-growth", pkg: "ringbuf", pattern: "RingGrowth", flags: []string{"-benchtime", "1x"}},
	{name: "transfer-item", pkg: "transfer", pattern: "BenchmarkItem", flags: []string{"-benchtime", "3000x"}},
	{name: "transfer-growth", pkg: "transfer", pattern: "Growth", flags: once},

	{name: "verbs-6.1", pkg: "cmd/rpctool", pattern: "Pingpong|Bandwidth|Libfabric", flags: once, kernel: "6.1"},
	{name: "verbs-6.12", pkg: "cmd/rpctool", pattern: "Pingpong", flags: once, kernel: "6.12"},
	{name: "rpc", pkg: "bench/guest", pattern: "RPC", flags: once, kernel: "6.1"},
	{name: "rpc-streams", pkg: "bench/guest", pattern: "Stream|Region", flags: once, kernel: "6.1"},
	{name: "rpc-idle", pkg: "rpc/internal/rdmatest", pattern: "IdleConnections", flags: once, kernel: "6.1"},
	{name: "stream", pkg: "rdmacm/stream", pattern: "Bulk", flags: []string{"-benchtime", "1000x"}, kernel: "6.1"},
	{name: "transfer", pkg: "cmd/rpctool", pattern: "Transfer", flags: once, kernel: "6.1"},
	{name: "capture", pkg: "ringbuf/capture", pattern: "WriteCapture", flags: once, kernel: "6.1"},
}

var besidePeers = [3]string{"Work", "goverbs", "Peer"}

var sections = []section{
	{name: "native", heads: besidePeers, chart: "Native: times as fast as the peer", rows: slices.Concat(mlx5Rows("1"), mlx5Rows("16"), nativeRPCRows, bridgeRows, nativeTransferRows, shmipcRows, ringRows, udpCaptureRows)},
	{name: "emulated", heads: besidePeers, chart: "Emulated, on Soft-RoCE: times as fast as the peer", rows: slices.Concat(verbsRows, rpcRows, rpcStreamRows, transferRows, bulkRows)},
	{name: "tails", heads: besidePeers, rows: tailRows},
	{name: "growth", heads: [3]string{"Work", "At ten times", "Before"}, rows: growthRows},
	{name: "headlines", page: "../../README.md", heads: besidePeers, rows: headlineRows, brief: true},
}

// headlineRows are the README's.
var headlineRows = slices.Concat(
	labelled("Native", mlx5Rows("1")[0], mlx5Rows("16")[0], shmTrip, shmipcBesideSocket, ringRows[0]),
	labelled("Emulated", libfabricTrip, tripBesideGRPC, rateBesideGRPC),
)

// labelled says in each row's name where it was measured.
func labelled(where string, rows ...row) []row {
	for i := range rows {
		rows[i].work = where + ": " + rows[i].work
	}
	return rows
}

// A benchmark names its series by their units.
type benchmark struct{ suite, name string }

func (b benchmark) in(unit string) series { return series{b.suite, b.name, unit} }

func nanoseconds(suite, name string) series { return series{suite, name, "ns/op"} }

func callRate(suite, name string) series { return series{suite, name, "calls/s"} }

// cost is a row where less is better, and rate one where more is.
func cost(work string, ours series, peerName string, peer series, unit string) row {
	return row{work: work, ours: ours, peerName: peerName, peer: peer, unit: unit, cost: true}
}

func rate(work string, ours series, peerName string, peer series, unit string) row {
	return row{work: work, ours: ours, peerName: peerName, peer: peer, unit: unit}
}

func mlx5Rows(batch string) []row {
	work, ours := "mlx5 post and poll, batch "+batch, series{"mlx5", "PostPoll/batch=" + batch, "ns/msg"}
	return []row{
		cost(work, ours, "libmlx5", series{"mlx5", "Libmlx5/batch=" + batch, "ns/msg"}, "ns"),
		cost(work, ours, "libmlx5 through cgo", series{"mlx5-cgo", "Cgo/batch=" + batch, "ns/msg"}, "ns"),
	}
}

func wholeCallRow(work, name string) row {
	return cost("A 64 B call on the mlx5 stand-in, both ends, "+work, series{"rpc-mlx5", "WholeCall/" + name, "ns/call"},
		"libmlx5's posts and polls", series{"rpc-mlx5", "WholeCall/libmlx5", "ns/msg"}, "ns")
}

var nativeRPCRows = []row{
	wholeCallRow("depth 1", "default/depth=1"),
	wholeCallRow("depth 1, `Borrowed`", "borrowed/depth=1"),
	wholeCallRow("depth 32", "default/depth=32"),
	rate("RPC layer alone, 32 B, depth 256, one core", callRate("rpc-layer", "Layer/default/depth=256"), "`Borrowed`", callRate("rpc-layer", "Layer/borrowed/depth=256"), "calls/s"),
	rate("RPC layer alone, depth 32", callRate("rpc-layer", "Layer/default/depth=32"), "`Borrowed`", callRate("rpc-layer", "Layer/borrowed/depth=32"), "calls/s"),
	cost("RPC layer alone, 1 MiB reply from a `Region`", nanoseconds("rpc-layer", "Reply/region/1024KiB"), "copied", nanoseconds("rpc-layer", "Reply/copied/1024KiB"), "ns"),
	cost("RPC layer alone, 64 KiB reply from a `Region`", nanoseconds("rpc-layer", "Reply/region/64KiB"), "copied", nanoseconds("rpc-layer", "Reply/copied/64KiB"), "ns"),
	cost("`rpc` over `shm://`, 64 B round trip", shmTrip.ours, "`Borrowed`", nanoseconds("rpc-shm", "Shm/borrowed/depth=1"), "ns"),
	rate("`rpc` over `shm://`, 64 B, depth 32", shmRate.ours, "`Borrowed`", callRate("rpc-shm", "Shm/borrowed/depth=32"), "calls/s"),
	shmTrip,
	shmRate,
}

var (
	bindTrip   = nanoseconds("shmipc", "RoundTrip/shmipc")
	socketTrip = nanoseconds("shmipc", "RoundTrip/socket")

	shmipcBesideSocket = cost("`shmipc`, 64 B round trip", bindTrip, "Unix socket", socketTrip, "ns")

	shmipcRows = []row{
		cost("`shmipc`, 64 B round trip", bindTrip, "cache line", nanoseconds("shmipc", "RoundTrip/cacheline"), "ns"),
		shmipcBesideSocket,
		cost("`shmipc`, both ends on one core", nanoseconds("shmipc-one-core", "RoundTrip/shmipc"), "Unix socket", nanoseconds("shmipc-one-core", "RoundTrip/socket"), "ns"),
		rate("`shmipc`, 32 goroutines", callRate("shmipc", "32Goroutines/shmipc"), "Unix socket", callRate("shmipc", "32Goroutines/socket"), "calls/s"),
		cost("`shmipc` in place, 1 MiB", nanoseconds("shmipc", "InPlace/1MiB"), "64 B", nanoseconds("shmipc", "InPlace/64B"), "ns"),
		cost("The same with `SkipZeroing`", nanoseconds("shmipc", "InPlace/1MiB-skip-zeroing"), "64 B", nanoseconds("shmipc", "InPlace/64B"), "ns"),
		cost("`shmipc` server, idle", series{"shmipc-idle", "Idle", "%core"}, "", series{}, "% of a core"),
	}
)

var ringRows = []row{
	rate("Ring hand-offs, 4 KiB", series{"ring", "HandOff/goverbs", "blocks/s"}, "libpsrdada", series{"ring", "HandOff/libpsrdada", "blocks/s"}, "blocks/s"),
}

func pingpongRow(kernel, waiting string) row {
	b := benchmark{"verbs-" + kernel, "Pingpong/" + waiting}
	return cost("64 B ping-pong, "+waiting+", Linux "+kernel, b.in("mean-us"), "`ibv_rc_pingpong`", b.in("peer-mean-us"), "µs")
}

func bandwidthRow(work string, b benchmark, peerName, peerUnit string) row {
	return rate(work, b.in("MB/s"), "`"+peerName+"`", b.in(peerUnit), "MB/s")
}

var verbsRows = []row{
	pingpongRow("6.1", "spin"), pingpongRow("6.12", "spin"),
	pingpongRow("6.1", "events"), pingpongRow("6.12", "events"),
	bandwidthRow("Write, 64 KiB", benchmark{"verbs-6.1", "Bandwidth/write"}, "ib_write_bw", "peer-MB/s"),
	bandwidthRow("Read, 64 KiB", benchmark{"verbs-6.1", "Bandwidth/read"}, "ib_read_bw", "peer-MB/s"),
}

var (
	latency    = benchmark{"rpc", "RPCLatency"}
	idleCrowd  = benchmark{"rpc-idle", "IdleConnections"}
	smallCalls = benchmark{"rpc", "RPCDepth32/64B"}
	pageCalls  = benchmark{"rpc", "RPCDepth32/4KiB"}

	tripBesideGRPC = cost("RPC, 64 B, depth 1, mean", latency.in("mean-us"), "gRPC", latency.in("grpc-mean-us"), "µs")

	rateBesideGRPC = rate("RPC, 64 B, depth 32", smallCalls.in("calls/s"), "gRPC", smallCalls.in("grpc-calls/s"), "calls/s")

	rpcRows = []row{
		cost("RPC, 64 B, depth 1, mean", latency.in("mean-us"), "`ibv_rc_pingpong`", latency.in("pingpong-mean-us"), "µs"),
		tripBesideGRPC,
		libfabricTrip,
		rateBesideGRPC,
		rate("RPC, 64 B, 32 goroutines", smallCalls.in("blocking-calls/s"), "gRPC", smallCalls.in("grpc-calls/s"), "calls/s"),
		rate("RPC, 4 KiB, depth 32", pageCalls.in("calls/s"), "gRPC", pageCalls.in("grpc-calls/s"), "calls/s"),
		rate("RPC, 4 KiB, 32 goroutines", pageCalls.in("blocking-calls/s"), "gRPC", pageCalls.in("grpc-calls/s"), "calls/s"),
		bandwidthRow("RPC, 1 MiB to `sink`", benchmark{"rpc", "RPCSink"}, "ib_read_bw", "ib_read_bw-MB/s"),
		cost("RPC server, 1,000 idle connections", idleCrowd.in("%core"), "", series{}, "% of a core"),
		cost("Its memory for each, the provider's rings aside", idleCrowd.in("KiB/conn"), "", series{}, "KiB"),
		cost("RPC, 64 B, beside them", idleCrowd.in("beside-us"), "alone", idleCrowd.in("alone-us"), "µs"),
	}
)

var bulkRows = []row{
	bandwidthRow("`stream`, 64 KiB writes", benchmark{"stream", "Bulk"}, "ib_send_bw", "ib_send_bw-MB/s"),
	bandwidthRow("`write` capture", benchmark{"capture", "WriteCapture"}, "ib_write_bw", "ib_write_bw-MB/s"),
}

func tails(work string, b benchmark) (rows []row) {
	for _, tail := range [][2]string{{"median", "p50-us"}, {"p99", "p99-us"}, {"p99.9", "p999-us"}} {
		rows = append(rows, cost(work+", "+tail[0], b.in(tail[1]), "gRPC", b.in("grpc-"+tail[1]), "µs"))
	}
	return rows
}

var tailRows = slices.Concat([]row{
	cost("64 B ping-pong, spin, median", series{"verbs-6.1", "Pingpong/spin", "p50-us"}, "", series{}, "µs"),
	cost("64 B ping-pong, spin, p99", series{"verbs-6.1", "Pingpong/spin", "p99-us"}, "", series{}, "µs"),
}, tails("RPC, 64 B, depth 1", latency), tails("RPC, 64 B, depth 32", smallCalls))

func rpcGrowth(work, name string) []row {
	b := benchmark{"rpc", "RPCGrowth/" + name}
	return []row{
		cost(work+": time a call", b.in("10x-us/call"), "", b.in("us/call"), "µs"),
		cost(work+": server's memory", b.in("10x-server-MiB"), "", b.in("server-MiB"), "MiB"),
	}
}

func ringGrowth(work, name string) []row {
	b := benchmark{"ring-growth", "RingGrowth/" + name}
	return []row{
		cost(work+": create, fill and empty", b.in("10x-ms"), "", b.in("ms"), "ms"),
		cost(work+": memory", b.in("10x-MiB"), "", b.in("MiB"), "MiB"),
	}
}

var growthRows = slices.Concat(
	rpcGrowth("RPC, 4 to 40 connections", "conns=4to40"),
	rpcGrowth("RPC, depth 32 to 320", "depth=32to320"),
	rpcGrowth("RPC, 1 to 10 MiB", "size=1to10MiB"),
	transferGrowthRows,
	ringGrowth("Ring, 32 to 320 blocks", "blocks=32to320"),
	ringGrowth("Ring, blocks of 413 to 4132 kB", "size=413to4132kB"),
)
