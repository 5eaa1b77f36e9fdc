package ringbuf_test

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/goverbs/goverbs/ringbuf"
)

func Example() {
	run := func(ctx context.Context, key ringbuf.Key) (err error) {
		ring, err := ringbuf.Create(key, ringbuf.Config{BlockSize: 4096, Blocks: 8})
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, ring.Close(), ringbuf.Destroy(key)) }()

		w, err := ring.LockWriter(ctx)
		if err != nil {
			return err
		}
		defer w.Close()
		block, err := w.Next(ctx)
		if err != nil {
			return err
		}
		if err := w.End(ctx, copy(block.Data, "a short block ends the transfer")); err != nil {
			return err
		}

		r, err := ring.LockReader(ctx) // usually in another process
		if err != nil {
			return err
		}
		defer r.Close()
		if block, err = r.Next(ctx); err != nil {
			return err
		}
		fmt.Printf("%s: %v\n", block.Data, block.Last)
		return r.Release()
	}
	if err := run(context.Background(), ringbuf.Key(0x7000000+2*os.Getpid())); err != nil {
		fmt.Println(err)
	}
	// Output: a short block ends the transfer: true
}
