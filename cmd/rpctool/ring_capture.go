package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/ringtool"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/capture"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

func newRingCaptureCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "capture ADDR:PORT...",
		Short: "Receive from the network straight into a ring",
		Long: `Receive from the network straight into a ring. Each stream becomes one observation
under the header in --header. Every byte is at its true time, or the run fails: what
is missing is filled in and marked. The counters are printed at the end.

  write  RC Writes of whole blocks; the stream may end anywhere
  send   an RC Send for each packet
  ud     a UD Send for each packet, of at most the MTU
  raw    UDP frames, with their 42-byte header, by a raw packet QP on mlx5
  udp    UDP by a socket, for hosts without RDMA; ADDR may be a multicast group

udp, raw and static ud need --seq-width, --format or --arrival-order. udp and raw
take several addresses. With --static, or any --peer flag, there is no handshake:
what the sender must be told is printed first.`,
		Example: `  rpctool ring capture 0.0.0.0:7480 -k dada --header obs.hdr
  rpctool ring capture 239.2.1.150:7148 --header obs.hdr --mode udp --packet-size 8256 --strip 64 --seq-width 8
  rpctool ring capture :7148 --format vdif --packet-size 5032 --threads 0-7 --frames-per-second 1600
  rpctool ring capture 239.2.1.1:7148 239.2.1.2:7148 --header obs.hdr --format spead --heap-size 16K --timestamp-step 4096 --item 0x4101=0-63
  rpctool ring capture 192.0.2.1:0 --header obs.hdr --peer 192.0.2.2 --peer-qpn 0x11 --peer-psn 0`,
		Args: cobra.MinimumNArgs(1),
	}
	key := keyFlag(cmd)
	asJSON := jsonFlag(cmd)
	config := captureFlags(cmd)
	gaps := cmd.Flags().String("gaps", "", "also append each gap to this `file`, for readers other than ring todisk")
	metrics := ringMetricsFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		cfg, err := config()
		if err != nil {
			return captureUsage(err)
		}
		cfg.MoreAddresses = args[1:]
		ctx, stop := context.WithCancel(cmd.Context())
		defer stop()
		if *gaps != "" {
			log, openErr := ringtool.OpenGapLog(*gaps, stop)
			if openErr != nil {
				return openErr
			}
			defer func() { err = errors.Join(err, log.Close()) }()
			cfg.OnGap = log.Add
		}
		return withRing(*key, func(ring *ringbuf.Ring) error { return ringCapture(ctx, args[0], ring, cfg, *metrics, *asJSON) })
	}
	return cmd
}

func captureFlags(cmd *cobra.Command) func() (capture.Config, error) {
	var cfg capture.Config
	var peer capture.Peer
	flags, device := cmd.Flags(), selectorFlags(cmd)
	stream := addStreamFlags(cmd, "leading bytes of each packet to keep out of the ring; in raw mode, of each frame")
	header := flags.String("header", "", "the `file` with the observation's header (required, except for VDIF)")
	flags.BoolVar(&cfg.ArrivalOrder, "arrival-order", false, "store packets that have no numbers as they come, though a lost one shifts all later data")
	var socketBuffer cli.Size
	flags.Var(&socketBuffer, "socket-buffer", "in udp mode, bytes in each socket's buffer (default 64M)")
	flags.Func("on-full", "the `policy` while the ring is full: block or drop (default block)", func(text string) (err error) {
		cfg.Drop, err = either(text, "block", "drop")
		return err
	})
	flags.BoolVarP(&cfg.Single, "single", "s", false, "exit after one observation")
	flags.BoolVar(&cfg.Frames, "frames", false, "in udp mode, lay packets out as raw mode does")
	flags.DurationVar(&cfg.IdleTimeout, "idle-timeout", 0, "the silence that ends an observation; negative for never (default 5s without a handshake)")
	flags.IntVar(&cfg.Depth, "depth", 0, "the number of receives to keep posted (default 1024)")
	flags.TextVar(&device.Source, "interface", netip.Addr{}, "the `address` of the interface on which to join a multicast group")
	cpu := flags.Int("cpu", 0, "pin the receiver to this processor")
	static := flags.Bool("static", false, "make no handshake")
	flags.TextVar(&peer.Addr, "peer", netip.Addr{}, "the sender's IP `address`")
	flags.Uint32Var(&peer.QPN, "peer-qpn", 0, "the sender's QP `number`")
	flags.Uint32Var(&peer.PSN, "peer-psn", 0, "the sender's first `PSN`")
	flags.IntVar((*int)(&peer.MTU), "peer-mtu", 0, "the sender's RDMA MTU (default: the port's)")
	flags.Uint32Var(&peer.QKey, "qkey", 0, "the `Q_Key` of a static set-up in ud mode (default 0x11111111)")
	return func() (_ capture.Config, err error) {
		cfg.Sources, cfg.SocketBuffer = stream.sources, int(socketBuffer)
		cfg.TOS, cfg.ServiceLevel = stream.tos, stream.serviceLevel
		cfg.Mode = stream.mode
		cfg.PacketSize = int(stream.packetSize)
		cfg.Strip = int(stream.strip)
		cfg.Sequence = stream.sequence
		cfg.Device = *device
		if flags.Changed("cpu") {
			cfg.CPU = cpu
		}
		if *static || slices.ContainsFunc([]string{"peer", "peer-qpn", "peer-psn", "peer-mtu", "qkey"}, flags.Changed) {
			cfg.Static = &peer
		}
		if *header != "" {
			if cfg.Header, err = dada.ReadHeader(*header); err != nil {
				return cfg, err
			}
		} else if stream.format.name != formatVDIF {
			return cfg, cli.Usagef("--header is required")
		}
		err = stream.format.configure(cmd, &cfg)
		return cfg, err
	}
}

func ringCapture(ctx context.Context, address string, ring *ringbuf.Ring, cfg capture.Config, metrics string, asJSON bool) (err error) {
	noteWaitForLock(ring, true)
	receiver, err := capture.Listen(ctx, address, ring, cfg)
	if errors.Is(err, context.Canceled) {
		return nil
	} else if err != nil {
		return captureUsage(err)
	}
	defer func() { err = errors.Join(err, receiver.Close()) }()
	if cfg.Static != nil {
		if err := printEndpoint(receiver.Endpoint(), cfg.Mode, asJSON); err != nil {
			return err
		}
	}
	if metrics != "" {
		web, err := serveMetrics(metrics, ringtool.RingMetrics(ring), ringtool.CaptureMetrics(ring, receiver))
		if err != nil {
			return err
		}
		defer web.Close()
	}
	for _, addr := range receiver.Addrs() {
		cli.Listening(os.Stderr, addr.String())
	}
	stopView := viewCapture(ctx, ring, receiver)
	err = receiver.Run(ctx)
	stopView()
	if asJSON {
		return errors.Join(err, cli.JSON(os.Stdout, receiver.Stats()))
	}
	fmt.Print(describeCapture(receiver.Stats()))
	return err
}

// viewCapture shows fill, rate and drops on a terminal until stop is called.
func viewCapture(ctx context.Context, ring *ringbuf.Ring, receiver *capture.Receiver) (stop func()) {
	if !cli.IsTerminal(os.Stderr) {
		return func() {}
	}
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		var meter rateMeter
		// If the ring is gone, Run says so.
		_ = cli.Watch(ctx, os.Stderr, time.Second, func() (string, error) {
			status, err := ring.Status()
			if err != nil {
				return "", err
			}
			stats := receiver.Stats()
			return describeFill(status) + "  " + meter.rate(stats.Bytes) + "\n" + describeCapture(stats), nil
		})
	}()
	return func() { cancel(); <-done }
}

func describeCapture(s capture.Stats) string {
	return fmt.Sprintf(`%s in %d packets; %d observation(s), %d interrupted
missing %d, lost %d, moved %d, late %d, duplicates %d, wrong length %d, stray %d
dropped: %d by the full ring, %d by the kernel, %d by the device
`, cli.Bytes(s.Bytes), s.Packets, s.Observations, s.Interrupted,
		s.Missing, s.Lost, s.Moved, s.Late, s.Duplicates, s.WrongLength, s.Stray, s.Dropped, s.KernelDrops, s.DeviceDrops)
}

func printEndpoint(e capture.Endpoint, mode capture.Mode, asJSON bool) error {
	if asJSON {
		return cli.JSON(os.Stdout, e)
	}
	fmt.Printf("gid %v\nqpn %#x\nmtu %d\n", e.GID, e.QPN, e.MTU)
	if mode == capture.ModeUD {
		fmt.Printf("qkey %#x\n", e.QKey)
		return nil
	}
	fmt.Printf("psn %#x\n", e.PSN)
	if mode == capture.ModeWrite {
		fmt.Printf("rkey %#x\naddress %#x\nstride %d\nblocks %d\nblock_size %d\n", e.RKey, e.Address, e.Stride, e.Blocks, e.BlockSize)
	}
	return nil
}
