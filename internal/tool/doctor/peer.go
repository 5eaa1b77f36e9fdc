package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/inventory"
	"github.com/goverbs/goverbs/internal/tool/monitor"
	"github.com/goverbs/goverbs/internal/tool/timing"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/uverbs"
)

// The probes are calls of echo. A server without that method serves as well,
// since its refusal has made the round trip too.
const (
	smallProbe = 16
	largeProbe = 6000 // fills a packet of the largest MTU
	lossProbes = 200
)

func (e *exam) checkPeer(ctx context.Context) {
	scheme, address, _ := ParsePeer(e.Peer) // a dial says what is wrong with it
	if scheme != "rdma" {
		if client := e.connect(ctx, ""); client != nil {
			client.Close()
		}
		return
	}
	if e.failed() {
		e.add(Finding{
			ID: "peer-unchecked", Level: Warning, Seen: e.Peer + " was not tried",
			Why: "This host can't use RDMA yet.", Fix: "rpctool doctor " + e.Peer + "   # after mending the failures above",
		})
		return
	}
	host, port, _ := net.SplitHostPort(address)
	addrs := e.findAddresses(ctx, host)
	if !e.checkRoutes(addrs) {
		return
	}
	if len(addrs) == 1 {
		host = addrs[0].String() // with its zone as sockets and ping take it
	}
	client := e.connect(ctx, net.JoinHostPort(host, port))
	if client == nil {
		return
	}
	defer client.Close()
	var conn rpc.ConnectionInfo
	if conns := client.Connections(); len(conns) > 0 {
		conn = conns[0]
		e.pass("peer-class", "packets to it have %s", describeTOS(conn.TOS))
	}
	e.checkSkipped(host, addrs, conn.Remote)
	e.checkPath(ctx, client, conn, host)
}

func (e *exam) dial(ctx context.Context) (*rpc.Client, error) {
	ctx, cancel := context.WithTimeout(ctx, e.Timeout)
	defer cancel()
	cfg := e.RPC
	cfg.Client.Connections, cfg.RDMA.ConnectRetries = 1, new(0)
	cfg.Client.MaxMessageSize = 0 // A small one would refuse the probes unsent.
	cfg.RDMA.CMEventTimeout = rpc.Duration(e.Timeout)
	return rpc.Dial(ctx, e.Peer, cfg)
}

// connect returns a client of the peer, or records why there is none. For RDMA,
// address is the peer's host and port.
func (e *exam) connect(ctx context.Context, address string) *rpc.Client {
	client, err := e.dial(ctx)
	if err == nil {
		e.pass("peer", "%s accepts a connection", e.Peer)
		return client
	}
	finding := Finding{Level: Failure, Seen: err.Error()}
	reject, rejected := errors.AsType[*rdmacm.RejectError](err)
	silent := errors.Is(err, context.DeadlineExceeded) || errors.Is(err, unix.ETIMEDOUT) || errors.Is(err, unix.EHOSTUNREACH)
	switch {
	case rejected && reject.Reason == rdmacm.RejectNoListener, !rejected && errors.Is(err, unix.ECONNREFUSED):
		finding.ID, finding.Why = "no-listener", "The peer is reached, but no program listens on that address and port. Or one does, and the address has moved since: doctor on the peer shows that."
		finding.Fix = "rpctool serve " + e.Peer + "   # on the peer"
	case silent && address != "" && e.tcpAnswers(ctx, address):
		finding.ID, finding.Seen = "rdma-unreachable", "the peer answers over TCP, but not over RDMA: "+err.Error()
		finding.Why = "It has no RDMA device at that address, something drops UDP port 4791, or its server is stuck."
		finding.Fix = "rpctool doctor   # on the peer; and on both: sudo iptables -I INPUT -p udp --dport 4791 -j ACCEPT"
	case silent:
		finding.ID, finding.Why = "peer-unreachable", "It doesn't answer over TCP either: it is down, or the address or the network is wrong."
		finding.Fix = "ip neighbour; ping HOST   # show how far packets get"
	default:
		finding.ID, finding.Why = "peer-error", "No connection came about: what listens there may be full, or no goverbs server."
		finding.Fix = "rpctool serve -v " + e.Peer + "   # on the peer, in its place, to test the path alone"
	}
	e.add(finding)
	return nil
}

// tcpAnswers reports whether the peer's kernel answers, if only with a refusal.
func (e *exam) tcpAnswers(ctx context.Context, address string) bool {
	dialer := net.Dialer{Timeout: e.Timeout}
	if source := net.ParseIP(e.RPC.Client.Source); source != nil {
		dialer.LocalAddr = &net.TCPAddr{IP: source}
	}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err == nil {
		conn.Close()
	}
	return err == nil || errors.Is(err, unix.ECONNREFUSED)
}

// probe returns an error if a call of that size got no answer.
func (e *exam) probe(ctx context.Context, client *rpc.Client, size int) error {
	ctx, cancel := context.WithTimeout(ctx, e.Timeout)
	defer cancel()
	_, err := client.Call(ctx, "echo", make([]byte, size), nil)
	switch rpc.CodeOf(err) {
	case rpc.DeadlineExceeded, rpc.Unavailable, rpc.Canceled:
		return err
	}
	return nil
}

// isBlackHole tries both sizes again on a new connection, to tell a path that
// swallows large packets from a peer that has just died.
func (e *exam) isBlackHole(ctx context.Context) bool {
	client, err := e.dial(ctx)
	if err != nil {
		return false
	}
	defer client.Close()
	return e.probe(ctx, client, smallProbe) == nil && e.probe(ctx, client, largeProbe) != nil
}

func (e *exam) checkPath(ctx context.Context, client *rpc.Client, conn rpc.ConnectionInfo, host string) {
	before, _ := monitor.Take(nil) // Without counters, no loss is seen.
	var latency timing.Histogram
	err := e.probe(ctx, client, smallProbe)
	for begin := time.Now(); err == nil && latency.Count() < lossProbes && time.Since(begin) < e.Timeout/2; {
		start := time.Now()
		if err = e.probe(ctx, client, largeProbe); err == nil {
			latency.Record(time.Since(start))
		}
	}
	after, _ := monitor.Take(nil)
	retransmissions := lossSigns(before, after, conn.Device)

	netdev := e.netdevOf(conn)
	lossFix := "ethtool -S " + netdev + " | grep -iE 'drop|discard|err'   # on both hosts and the switch; RoCE wants PFC or ECN, and --tos for the class that has them"
	switch {
	case err != nil && latency.Count() == 0 && e.isBlackHole(ctx):
		// 88 bytes hold RoCE's headers, 28 those of a ping over IPv4.
		e.add(Finding{
			ID: "mtu-black-hole", Level: Failure,
			Seen: fmt.Sprintf("calls of %d bytes pass, and those of %d vanish, at an RDMA MTU of %d", smallProbe, largeProbe, conn.MTU),
			Why:  "Something on the path has a smaller MTU than both ends, and RDMA doesn't discover that.",
			Fix: fmt.Sprintf("sudo ip link set %s mtu 1500   # or raise the switches' until this passes: ping -M do -s %d %s",
				netdev, conn.MTU+88-28, host),
		})
	case err != nil:
		e.add(Finding{
			ID: "calls-fail", Level: Failure, Fix: lossFix,
			Seen: strings.Join(append([]string{fmt.Sprintf("after %d calls: %v", latency.Count(), err)}, retransmissions...), "; "),
			Why:  "The peer stopped answering, or the path loses too much to recover.",
		})
	case len(retransmissions) > 0:
		e.add(Finding{
			ID: "loss", Level: Warning, Fix: lossFix,
			Seen: fmt.Sprintf("during %d calls, the counters of %s rose: %s", latency.Count(), conn.Device, strings.Join(retransmissions, ", ")),
			Why:  "Packets were sent again, which costs much speed: they were lost, or a host was too busy to answer.",
		})
	default:
		e.pass("path", "%d calls of %d bytes passed at MTU %d with no retransmission; the median took %s",
			latency.Count(), largeProbe, conn.MTU, cli.Latency(latency.Quantile(0.5)))
	}
}

// netdevOf returns the interface that a connection uses, or a word to stand for it.
func (e *exam) netdevOf(conn rpc.ConnectionInfo) string {
	local, _ := netip.ParseAddrPort(conn.Local)
	netdev, _ := e.findGID(func(g inventory.GID) bool { return g.GID == uverbs.GIDOf(local.Addr()) })
	return cmp.Or(netdev, "NETDEV")
}

// lossSigns describes the retransmission counters of a device that have risen.
func lossSigns(before, after *monitor.Sample, device string) (signs []string) {
	counters := []string{
		"duplicate_request",
		"completer_retry_err", "out_of_seq_request", "rcvd_seq_err", // rxe
		"local_ack_timeout_err", "out_of_sequence", "packet_seq_err", "implied_nak_seq_err", "roce_adp_retrans", // mlx5
	}
	for port := 1; before.Find(device, port) != nil && after.Find(device, port) != nil; port++ {
		for _, name := range counters {
			if n := after.Find(device, port).Growth(before.Find(device, port), name); n > 0 {
				signs = append(signs, fmt.Sprintf("%s by %d", name, n))
			}
		}
	}
	return signs
}
