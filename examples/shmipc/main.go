//go:build linux

// Command shmipc starts two server processes on one shared segment, and asks
// both about its argument in a single batch.
//
//	go run ./examples/shmipc 'some text'
package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"

	"github.com/goverbs/goverbs/shmipc"
)

const (
	upperID = iota + 1
	hashID
)

// A handler returns the size of its whole output, so that a caller who gave too
// little room learns how much is needed.
func upper(_ context.Context, in, out []byte) (int, error) {
	text := bytes.ToUpper(in)
	copy(out, text)
	return len(text), nil
}

func hash(_ context.Context, in, out []byte) (int, error) {
	sum := sha256.Sum256(in)
	copy(out, sum[:])
	return len(sum), nil
}

func main() {
	var err error
	switch args := os.Args[1:]; {
	case len(args) == 1:
		err = ask(args[0])
	case len(args) == 2 && args[0] == "upper":
		err = serve(args[1], upperID, upper)
	case len(args) == 2 && args[0] == "hash":
		err = serve(args[1], hashID, hash)
	default:
		err = errors.New("usage: shmipc TEXT")
	}
	if err != nil {
		log.Fatal(err)
	}
}

// serve says when it is ready, and runs until its standard input ends.
func serve(name string, id uint32, handler shmipc.Handler) error {
	segment, err := shmipc.Open(context.Background(), name, shmipc.Config{})
	if err != nil {
		return err
	}
	defer segment.Close()
	if err := segment.Register(id, handler); err != nil {
		return err
	}
	fmt.Println()
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

func ask(text string) error {
	ctx := context.Background()
	name := fmt.Sprint("example-", os.Getpid())
	segment, err := shmipc.Open(ctx, name, shmipc.Config{})
	if err != nil {
		return err
	}
	defer segment.Close()
	for _, service := range []string{"upper", "hash"} {
		stop, err := start(service, name)
		if err != nil {
			return fmt.Errorf("starting the %s server: %w", service, err)
		}
		defer stop()
	}

	calls := []shmipc.Call{
		{ID: upperID, Input: []byte(text), Output: make([]byte, 3*len(text))},
		{ID: hashID, Input: []byte(text), Output: make([]byte, sha256.Size)},
	}
	if err := segment.CallBatch(ctx, calls); err != nil {
		return err
	}
	fmt.Printf("%q\n%x\n", calls[0].Output[:calls[0].N], calls[1].Output[:calls[1].N])
	return nil
}

func start(args ...string) (stop func(), err error) {
	cmd := exec.Command("/proc/self/exe", args...)
	cmd.Stderr = os.Stderr
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
		return nil, err
	}
	_, err = stdout.Read(make([]byte, 1))
	return func() {
		if err := errors.Join(stdin.Close(), cmd.Wait()); err != nil {
			log.Print(err)
		}
	}, err
}
