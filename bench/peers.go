package main

// The rows beside UCX and libfabric.

var (
	shmTrip = cost("`rpc` over `shm://`, 64 B round trip", nanoseconds("rpc-shm", "Shm/default/depth=1"), "UCX", nanoseconds("ucx", "RoundTrip"), "ns")
	shmRate = rate("`rpc` over `shm://`, 64 B, depth 32", callRate("rpc-shm", "Shm/default/depth=32"),
		"UCX, messages one way", series{"ucx", "MessageRate", "messages/s"}, "a second")

	besideLibfabric = benchmark{"verbs-6.1", "RPCBesideLibfabric"}
	libfabricTrip   = cost("RPC, 64 B round trip within one device", besideLibfabric.in("mean-us"),
		"libfabric", besideLibfabric.in("peer-mean-us"), "µs")
)
