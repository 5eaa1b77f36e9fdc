package main

import "slices"

func losslessRows(size string) []row {
	b, work := benchmark{"udp-capture", "LosslessRate/" + size + "KiB"}, "`udp` capture of SPEAD on loopback, "+size+" KiB: "
	return []row{
		rate(work+"highest rate without loss", b.in("packets/s"), "`spead2_recv`", b.in("spead2-packets/s"), "packets/s"),
		cost(work+"CPU time a packet", b.in("cpu-ns/packet"), "`spead2_recv`", b.in("spead2-cpu-ns/packet"), "ns"),
	}
}

var (
	vdifPlacing = benchmark{"vdif", "Placing"}

	udpCaptureRows = slices.Concat(losslessRows("1"), losslessRows("8"), []row{
		cost("`udp` capture of VDIF, 8 threads, 1 KiB: CPU time a packet", vdifPlacing.in("ns/packet"), "our plain numbers", vdifPlacing.in("plain-ns/packet"), "ns"),
	})
)
