package main

// The rows of rpc's streams and Regions, and of the gRPC bridge.

func bridgeRow(work, callers string) row {
	return rate("gRPC stub over `shm://`, 64 B, "+work, callRate("grpcbridge", "Stub/bridge/callers="+callers),
		"gRPC, Unix socket", callRate("grpcbridge", "Stub/grpc/callers="+callers), "calls/s")
}

var bridgeRows = []row{bridgeRow("one caller", "1"), bridgeRow("32 goroutines", "32")}

var (
	smallMessages = benchmark{"rpc-streams", "SmallStream"}
	fromRegion    = benchmark{"rpc-streams", "FromRegion"}

	rpcStreamRows = []row{
		rate("RPC stream, 64 B", smallMessages.in("messages/s"), "gRPC", smallMessages.in("grpc-messages/s"), "messages/s"),
		regionRow("RPC stream, 1 MiB from a `Region`", "stream-MB/s"),
		regionRow("RPC, 1 MiB replies from a `Region`", "reply-MB/s"),
		regionRow("The same into a `Buffer`", "buffer-MB/s"),
	}
)

func regionRow(work, unit string) row {
	return rate(work, fromRegion.in(unit), "`ib_write_bw`", fromRegion.in("ib_write_bw-MB/s"), "MB/s")
}
