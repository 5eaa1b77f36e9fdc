package rpc_test

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
)

// serveVariable makes the test binary an echo server at the URL that it holds,
// until its input ends.
const serveVariable = "GOVERBS_TEST_SERVE"

func TestMain(m *testing.M) {
	url := os.Getenv(serveVariable)
	if url == "" {
		os.Exit(m.Run())
	}
	s := check.Must(rpc.NewServer(rpc.Config{}))
	defer s.Close()
	echo := func(_ context.Context, req *rpc.Request) ([]byte, error) { return req.Payload, nil }
	s.Handle("echo", echo)
	s.Handle("borrow", echo, rpc.Borrowed)
	check.Must(s.Listen(context.Background(), url))
	fmt.Println()
	check.Must(io.Copy(io.Discard, os.Stdin))
}

// BenchmarkShm echoes 64 bytes between two processes.
func BenchmarkShm(b *testing.B) {
	url := overShm.URL(b)
	server := exec.Command(check.Must(os.Executable()))
	server.Env = append(os.Environ(), serveVariable+"="+url)
	input, output := check.Must(server.StdinPipe()), check.Must(server.StdoutPipe())
	check.OK(b, server.Start())
	b.Cleanup(func() {
		input.Close()
		check.OK(b, server.Wait())
	})
	check.Must(output.Read(make([]byte, 1)))
	c := overShm.Dial(b, url, rpc.Config{})
	for _, form := range forms {
		for _, depth := range []int{1, 32} {
			b.Run(fmt.Sprintf("%s/depth=%d", form[0], depth), func(b *testing.B) { pipeline(b, c, form[1], 64, min(depth, b.N)) })
		}
	}
}
