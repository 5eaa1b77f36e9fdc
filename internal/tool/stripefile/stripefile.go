// Package stripefile copies a file over a multiqp connection. The file is one
// stream. The receiver answers with an empty stream once the file is on its
// disk, and the sender succeeds only then.
package stripefile

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/goverbs/goverbs/internal/tool/wholefile"
	"github.com/goverbs/goverbs/uverbs/multiqp"
)

// Progress is written each byte that moves, and is Done after the last.
type Progress interface {
	io.Writer
	Done()
}

// Result describes a finished copy.
type Result struct {
	Bytes   int64
	Elapsed time.Duration
	Stats   multiqp.Stats
}

// Send sends the file or pipe at path. It calls started once it is connected.
func Send(ctx context.Context, path, address string, config multiqp.Config, started func(size int64) Progress) (Result, error) {
	file, err := os.Open(path)
	if err != nil {
		return Result{}, err
	}
	defer file.Close()
	defer context.AfterFunc(ctx, func() { file.Close() })() // wakes the read of a pipe
	info, err := file.Stat()
	if err != nil {
		return Result{}, err
	}
	if info.IsDir() {
		return Result{}, fmt.Errorf("%s is a directory", path)
	}
	conn, err := multiqp.Dial(ctx, address, config)
	if err != nil {
		return Result{}, err
	}
	defer conn.Close()
	start, progress := time.Now(), started(info.Size())
	size, err := conn.Send(ctx, io.TeeReader(file, progress))
	progress.Done()
	if err != nil {
		return Result{}, err
	}
	if _, err := conn.Receive(ctx, io.Discard); err != nil {
		return Result{}, fmt.Errorf("the server did not confirm that it has stored the file: %w", err)
	}
	return Result{Bytes: size, Elapsed: time.Since(start), Stats: conn.Stats()}, nil
}

// Receive stores the next client's file at path, which it replaces only once all
// has come. It calls ready once it can write there, and started once a client has
// connected.
func Receive(ctx context.Context, path string, listener *multiqp.Listener, ready func(), started func() Progress) (Result, error) {
	var conn *multiqp.Conn
	var start time.Time
	var size int64
	err := wholefile.Write(path, func(file io.Writer) (err error) {
		ready()
		if conn, err = listener.Accept(ctx); err != nil {
			return err
		}
		start = time.Now()
		progress := started()
		defer progress.Done()
		if size, err = conn.Receive(ctx, io.MultiWriter(file, progress)); err == io.EOF { //nolint:errorlint // Receive doesn't wrap it
			return fmt.Errorf("the client %s left before it sent anything", conn.RemoteAddr())
		}
		return err
	})
	if conn != nil {
		defer conn.Close()
	}
	if err != nil {
		return Result{}, err
	}
	if _, err := conn.Send(ctx, strings.NewReader("")); err != nil {
		return Result{}, fmt.Errorf("the file is stored, but the client has not heard so: %w", err)
	}
	return Result{Bytes: size, Elapsed: time.Since(start), Stats: conn.Stats()}, nil
}
