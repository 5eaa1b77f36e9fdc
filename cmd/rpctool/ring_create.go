package main

import (
	"fmt"
	"io/fs"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/ringbuf"
)

func newRingCreateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "create",
		Short:   "Make a ring and its header ring, as dada_db does",
		Example: "  rpctool ring create -k dada -b 413184 -n 8",
		Args:    cobra.NoArgs,
	}
	key, flags := keyFlag(cmd), cmd.Flags()
	blockSize, headerSize := cli.Size(512<<10), cli.Size(4096)
	flags.VarP(&blockSize, "block-size", "b", "bytes in a block")
	flags.VarP(&headerSize, "header-size", "a", "bytes in a block of the header ring")
	blocks := flags.IntP("blocks", "n", 4, "the number of blocks")
	readers := flags.IntP("readers", "r", 1, "the number of readers, each of which gets every block")
	var permissions fs.FileMode
	flags.Func("share", "`who` else may use the ring: group or all (default: only its owner)", func(text string) error {
		all, err := either(text, "group", "all")
		permissions = 0o660
		if all {
			permissions = 0o666
		}
		return err
	})
	cmd.RunE = func(*cobra.Command, []string) error {
		switch {
		case blockSize < 1 || headerSize < 1 || max(blockSize, headerSize) > ringbuf.MaxBlockSize:
			return cli.Usagef("a block holds from 1 byte to %s", cli.Bytes(int64(ringbuf.MaxBlockSize)))
		case *blocks < 1 || *blocks > ringbuf.MaxBlocks:
			return cli.Usagef("a ring has 1 to %d blocks, not %d", ringbuf.MaxBlocks, *blocks)
		case *readers < 1 || *readers > ringbuf.MaxReaders:
			return cli.Usagef("a ring has 1 to %d readers, not %d", ringbuf.MaxReaders, *readers)
		}
		ring, err := ringbuf.Create(*key, ringbuf.Config{
			BlockSize: int(blockSize), Blocks: *blocks, Readers: *readers, HeaderSize: int(headerSize), Permissions: permissions,
		})
		if err != nil {
			return err
		}
		fmt.Printf("created ring %v: %d blocks of %d bytes, for %d reader(s)\n", *key, *blocks, int64(blockSize), *readers)
		return ring.Close()
	}
	return cmd
}
