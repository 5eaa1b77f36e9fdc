package main

import "slices"

var (
	transferItem = benchmark{"transfer-item", "Item"}

	nativeTransferRows = []row{
		cost("`transfer`, an item of a batch of 992", transferItem.in("ns/item"), "our raw post and poll", transferItem.in("raw-ns/item"), "ns"),
	}
)

var transferRows = []row{
	bandwidthRow("`transfer`, batches of 64 KiB writes", benchmark{"transfer", "Transfer/write"}, "ib_write_bw", "peer-MB/s"),
	bandwidthRow("`transfer`, batches of 64 KiB reads", benchmark{"transfer", "Transfer/read"}, "ib_read_bw", "peer-MB/s"),
	bandwidthRow("`transfer`, 1,000 scattered 4 KiB writes", benchmark{"transfer", "Transfer/scattered"}, "ib_write_bw", "peer-MB/s"),
}

func transferGrowth(work, name string) []row {
	b := benchmark{"transfer-growth", "Growth/" + name}
	return []row{
		cost(work+": set up, read and close", b.in("10x-ms"), "", b.in("ms"), "ms"),
		cost(work+": memory allocated", b.in("10x-MiB"), "", b.in("MiB"), "MiB"),
	}
}

var transferGrowthRows = slices.Concat(
	transferGrowth("`transfer`, 10,000 to 100,000 items", "items=10000to100000"),
	transferGrowth("`transfer`, 300 to 3,000 regions", "regions=300to3000"),
	transferGrowth("`transfer`, 10 to 100 peers", "peers=10to100"),
)
