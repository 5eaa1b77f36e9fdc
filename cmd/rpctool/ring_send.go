package main

import (
	"fmt"
	"io"
	"net/netip"
	"os"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/ringtool"
	"github.com/goverbs/goverbs/ringbuf/capture"
)

func newRingSendCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "send ADDR:PORT",
		Short: "Send a file or a test pattern to ring capture",
		Long: `Send a file, byte for byte, or a test pattern to ring capture, as one observation.
In the pattern each 8 bytes hold their own offset, little-endian. In every mode but
write, the last packet is padded with zeros. With a file, --strip must make room for
any sequence number.

With --format, the data goes in SPEAD heaps, or in VDIF frames from the present
second on. A file of VDIF is taken to hold frames, and is sent as it is.`,
		Example: `  rpctool ring send 192.0.2.1:7480 --file voltages.raw
  rpctool ring send 192.0.2.1:7148 --bytes 1G --mode udp --packet-size 8256 --strip 64 --seq-width 8 --rate 500M
  rpctool ring send 192.0.2.1:7148 --bytes 1G --format vdif --packet-size 5032 --threads 0-7 --frames-per-second 1600 --rate 64M`,
		Args: cobra.ExactArgs(1),
	}
	var cfg capture.SendConfig
	var size, rate cli.Size
	flags := cmd.Flags()
	asJSON := jsonFlag(cmd)
	device := selectorFlags(cmd)
	stream := addStreamFlags(cmd, "bytes to put before each packet's data, for the receiver to strip")
	file := flags.String("file", "", "the `file` to send; - for standard input")
	flags.Var(&size, "bytes", "the number of bytes of the test pattern to send")
	flags.Var(&rate, "rate", "bytes a second (default: no limit)")
	flags.TextVar(&cfg.Source, "source", netip.Addr{}, "the local IP `address` to send from")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if flags.Changed("file") == flags.Changed("bytes") {
			return cli.Usagef("give either --file or --bytes")
		}
		data, total := io.LimitReader(new(ringtool.Pattern), int64(size)), int64(size)
		if *file == "-" {
			data = os.Stdin
		} else if flags.Changed("file") {
			f, err := os.Open(*file)
			if err != nil {
				return err
			}
			defer f.Close()
			info, err := f.Stat()
			if err != nil {
				return err
			}
			if info.IsDir() {
				return fmt.Errorf("%s is a directory", *file)
			}
			data, total = f, info.Size()
		}
		bar := cli.ByteProgress(os.Stderr, "sending", total)
		if cli.IsTerminal(os.Stderr) {
			cfg.Progress = bar.Set
		}
		cfg.Mode = stream.mode
		cfg.PacketSize = int(stream.packetSize)
		cfg.HeaderSize = int(stream.strip)
		cfg.Sequence = stream.sequence
		cfg.Overwrite = flags.Changed("bytes") // the pattern is nobody's data
		cfg.Rate, cfg.Device = float64(rate), *device
		cfg.Sources = stream.sources
		cfg.TOS, cfg.ServiceLevel = stream.tos, stream.serviceLevel
		if err := stream.format.configureSender(cmd, &cfg); err != nil {
			return captureUsage(err)
		}
		stats, err := capture.Send(cmd.Context(), args[0], data, cfg)
		bar.Done()
		if err != nil {
			return captureUsage(err)
		}
		if *asJSON {
			return cli.JSON(os.Stdout, stats)
		}
		fmt.Printf("sent %s in %d packets, at %s\n", cli.Bytes(stats.Bytes), stats.Packets, cli.Rate(float64(stats.Bytes)/stats.Elapsed.Seconds()))
		return nil
	}
	return cmd
}
