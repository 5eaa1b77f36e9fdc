// This program stripes a file over eight queue pairs to itself, and shows what
// each of them carried.
//
//	go run ./examples/multiqp FILE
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

	"github.com/goverbs/goverbs/uverbs/multiqp"
)

var config = multiqp.Config{QPs: 8, Window: 1 << 20}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: multiqp FILE")
	}
	if err := run(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func run(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	ctx, cancel := context.WithCancelCause(context.Background())
	defer cancel(nil)
	listener, err := multiqp.Listen(ctx, "localhost:0", config)
	if err != nil {
		return err
	}
	defer listener.Close()

	original, copied := sha256.New(), sha256.New()
	sent := make(chan error, 1)
	go func() {
		err := send(ctx, listener.Addr().String(), io.TeeReader(file, original))
		if err != nil {
			cancel(err)
		}
		sent <- err
	}()

	conn, err := listener.Accept(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := conn.Receive(ctx, copied); err != nil {
		return err
	}
	if err := <-sent; err != nil {
		return err
	}
	for _, qp := range conn.Stats().QPs {
		fmt.Printf("QP %d carried %d bytes\n", qp.Number, qp.BytesReceived)
	}
	if !bytes.Equal(original.Sum(nil), copied.Sum(nil)) {
		return errors.New("the copy differs")
	}
	fmt.Println("the copy has the same SHA-256")
	return nil
}

func send(ctx context.Context, address string, source io.Reader) error {
	conn, err := multiqp.Dial(ctx, address, config)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.Send(ctx, source)
	return err
}
