//go:build linux

package shmipc_test

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"os"

	"github.com/goverbs/goverbs/shmipc"
)

func Example() {
	ctx := context.Background()
	segment, err := shmipc.Open(ctx, fmt.Sprint("example-", os.Getpid()), shmipc.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer segment.Close()

	// The server is usually another process that opened the same name.
	const upper = 1
	err = segment.Register(upper, func(_ context.Context, in, out []byte) (int, error) {
		copy(out, bytes.ToUpper(in))
		return len(in), nil
	})
	if err != nil {
		log.Fatal(err)
	}

	out := make([]byte, 16)
	n, err := segment.Call(ctx, upper, []byte("copied"), out)
	fmt.Println(string(out[:n]), err)

	err = segment.CallInPlace(ctx, upper, shmipc.InPlace{
		InputSize: 8, OutputSize: 8,
		Build: func(in []byte) { copy(in, "in place") },
		Read:  func(out []byte) { fmt.Print(string(out), " ") },
	})
	fmt.Println(err)
	// Output:
	// COPIED <nil>
	// IN PLACE <nil>
}
