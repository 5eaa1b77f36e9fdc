package main

import (
	"errors"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/ringtool"
	"github.com/goverbs/goverbs/ringbuf/capture"
	"github.com/goverbs/goverbs/ringbuf/capture/spead"
	"github.com/goverbs/goverbs/ringbuf/capture/vdif"
)

const (
	formatVDIF  = "vdif"
	formatSPEAD = "spead"
)

// formatFlags describe a telescope's own packets.
type formatFlags struct {
	name     string
	vdif     vdif.Stream
	spead    spead.Stream
	heapSize cli.Size
}

// flagsOfFormat lists the flags that mean nothing under any other format.
var flagsOfFormat = map[string][]string{
	formatVDIF:  {"threads", "frames-per-second"},
	formatSPEAD: {"heap-size", "timestamp-item", "timestamp-step", "timestamp-first", "item", "flavour"},
}

func addFormatFlags(cmd *cobra.Command) *formatFlags {
	f, flags := new(formatFlags), cmd.Flags()
	flags.Func("format", "the packets' `format`: vdif or spead (default: plain packets)", func(text string) error {
		_, err := either(text, formatVDIF, formatSPEAD)
		f.name = strings.ToLower(text)
		return err
	})
	flags.Func("threads", "VDIF: the threads' `ids`, such as 0-7, 1,3,5 or 2", func(text string) error {
		ids, err := ringtool.ParseList(text)
		for _, id := range ids {
			f.vdif.Threads = append(f.vdif.Threads, int(min(id, math.MaxInt32)))
		}
		return err
	})
	flags.IntVar(&f.vdif.FramesPerSecond, "frames-per-second", 0, "VDIF: the `number` of frames that each thread has in a second")
	flags.Var(&f.heapSize, "heap-size", "SPEAD: bytes of data in each heap")
	numberFlag(cmd, "timestamp-item", "SPEAD: the timestamp's item `id`; 1 is the heap counter (default 0x1600)", func(n uint64) { f.spead.Timestamp = n })
	numberFlag(cmd, "timestamp-step", "SPEAD: the `increase` from one timestamp to the next (default 1)", func(n uint64) { f.spead.Step = n })
	numberFlag(cmd, "timestamp-first", "SPEAD: the `timestamp` at UTC_START (default: that of the first heap)", func(n uint64) { f.spead.First = &n })
	flags.Func("item", "SPEAD: `ID=VALUES` of an item that places heaps, such as 0x4101=0-63; repeat it, the fastest last", func(text string) error {
		idText, list, ok := strings.Cut(text, "=")
		if !ok {
			return errors.New("it must be ID=VALUES, such as 0x4103=0-768/256")
		}
		id, idErr := ringtool.ParseNumber(idText)
		values, listErr := ringtool.ParseList(list)
		f.spead.Items = append(f.spead.Items, spead.Item{ID: id, Values: values})
		return errors.Join(idErr, listErr)
	})
	flags.Func("flavour", "SPEAD: the `flavour` to send, 64-40 or 64-48; capture takes either (default 64-48)", func(text string) error {
		wide, err := either(text, "64-40", "64-48")
		f.spead.AddressBits = 40
		if wide {
			f.spead.AddressBits = 48
		}
		return err
	})
	return f
}

func numberFlag(cmd *cobra.Command, name, usage string, set func(uint64)) {
	cmd.Flags().Func(name, usage, func(text string) error {
		n, err := ringtool.ParseNumber(text)
		set(n)
		return err
	})
}

// settle checks the flags together. A format's mode is udp unless one is given.
func (f *formatFlags) settle(cmd *cobra.Command, mode *capture.Mode) error {
	for format, names := range flagsOfFormat {
		if i := slices.IndexFunc(names, cmd.Flags().Changed); i >= 0 && format != f.name {
			return cli.Usagef("--%s needs --format %s", names[i], format)
		}
	}
	if f.name != "" && !cmd.Flags().Changed("mode") {
		*mode = capture.ModeUDP
	}
	f.spead.HeapSize = int(f.heapSize)
	return nil
}

func (f *formatFlags) configure(cmd *cobra.Command, cfg *capture.Config) error {
	switch err := f.settle(cmd, &cfg.Mode); {
	case err != nil:
		return err
	case f.name == formatVDIF:
		return f.vdif.Configure(cfg)
	case f.name == formatSPEAD:
		return f.spead.Configure(cfg)
	}
	return nil
}

// configureSender takes a file of VDIF to hold frames already.
func (f *formatFlags) configureSender(cmd *cobra.Command, cfg *capture.SendConfig) error {
	switch err := f.settle(cmd, &cfg.Mode); {
	case err != nil:
		return err
	case f.name == formatVDIF && !cmd.Flags().Changed("file"):
		return f.vdif.ConfigureSender(cfg, time.Now())
	case f.name == formatVDIF && cfg.PacketSize == 0:
		return cli.Usagef("--packet-size is required: that of the file's frames")
	case f.name == formatSPEAD:
		return f.spead.ConfigureSender(cfg)
	}
	return nil
}
