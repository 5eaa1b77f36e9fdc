package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/ringtool"
	"github.com/goverbs/goverbs/ringbuf/capture"
)

// streamFlags are what ring capture and ring send must agree on.
type streamFlags struct {
	mode              capture.Mode
	packetSize, strip cli.Size
	sequence          capture.Sequence
	sources           capture.Sources
	format            *formatFlags
	tos, serviceLevel uint8
}

func addStreamFlags(cmd *cobra.Command, stripUsage string) *streamFlags {
	s, flags := new(streamFlags), cmd.Flags()
	flags.Func("mode", "the `transport`: write, send, ud, raw or udp (default write)", func(text string) (err error) {
		s.mode, err = capture.ParseMode(text)
		return err
	})
	flags.Var(&s.packetSize, "packet-size", "bytes in each message or UDP payload (default 1024)")
	flags.Var(&s.strip, "strip", stripUsage)
	flags.IntVar(&s.sequence.Width, "seq-width", 0, "`bytes` in each packet's sequence number, 1 to 8 (default: none)")
	flags.IntVar(&s.sequence.Offset, "seq-offset", 0, "the sequence number's `offset` in the packet")
	flags.Uint64Var(&s.sequence.Step, "seq-step", 0, "the `increase` of the sequence number from one packet to the next (default 1)")
	flags.Func("seq-order", "the sequence number's byte `order`: big or little (default big)", func(text string) (err error) {
		s.sequence.LittleEndian, err = either(text, "big", "little")
		return err
	})
	numberFlag(cmd, "seq-first", "the sequence `number` at UTC_START (default: that of the first packet)", func(n uint64) { s.sequence.First = &n })
	flags.Func("ids", "the `ids` of several sources to interleave, such as 0-3 or 5,2,7", func(text string) (err error) {
		s.sources.IDs, err = ringtool.ParseList(text)
		return err
	})
	flags.IntVar(&s.sources.Width, "id-width", 0, "`bytes` in each packet's source id, in the order of --seq-order")
	flags.IntVar(&s.sources.Offset, "id-offset", 0, "the source id's `offset` in the packet")
	s.format = addFormatFlags(cmd)
	tosFlag(cmd, &s.tos)
	flags.Uint8Var(&s.serviceLevel, "sl", 0, "the service `level` on InfiniBand, 0 to 15")
	return s
}

// either reports whether text is the second of two words.
func either(text, no, yes string) (bool, error) {
	if !strings.EqualFold(text, no) && !strings.EqualFold(text, yes) {
		return false, errors.New("it must be " + no + " or " + yes)
	}
	return strings.EqualFold(text, yes), nil
}

// captureUsage makes an impossible setting an error of usage.
func captureUsage(err error) error {
	if _, ok := errors.AsType[*capture.ConfigError](err); ok {
		return cli.Usagef("%w", err)
	}
	return err
}
