// Command ringbuf takes a stream from a sender, over RoCE, through a PSRDADA
// ring, into a .dada file.
//
//	go run ./examples/ringbuf DIRECTORY
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/capture"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

const headerText = `HDR_VERSION 1.0
TELESCOPE   PKS
SOURCE      J0437-4715
UTC_START   unset        # stamped when the stream begins
`

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: ringbuf DIRECTORY")
	}
	if err := run(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func run(dir string) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	header, err := dada.ParseHeader([]byte(headerText))
	if err != nil {
		return err
	}

	// A ring outlives its processes, so a program that makes one removes it.
	const key = 0xdad0
	ring, err := ringbuf.Create(key, ringbuf.Config{BlockSize: 413184, Blocks: 8})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, ring.Close(), ringbuf.Destroy(key)) }()

	// dada_dbdisk or dspsr could be the reader instead.
	disk, err := dada.StartDiskWriter(ctx, ring, dada.DiskConfig{
		Dir: dir, Single: true,
		OnFile: func(name string, size int64) { fmt.Println("wrote", size, "bytes to", name) },
	})
	if err != nil {
		return err
	}
	defer disk.Close()

	receiver, err := capture.Listen(ctx, "localhost:0", ring, capture.Config{Header: header, Single: true})
	if err != nil {
		return err
	}
	defer receiver.Close()
	captured := make(chan error, 1)
	go func() { captured <- receiver.Run(ctx) }()

	// The sender is usually another host.
	data := strings.NewReader(strings.Repeat("voltages", 125_000))
	if _, err := capture.Send(ctx, receiver.Addr().String(), data, capture.SendConfig{}); err != nil {
		return err
	}
	return errors.Join(<-captured, disk.Wait(ctx))
}
