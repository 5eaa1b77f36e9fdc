package stream_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strconv"
	"testing"

	"github.com/goverbs/goverbs/internal/kernel/memlock"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rdmacm/stream"
	"github.com/goverbs/goverbs/testenv"
)

func TestBuffersGrowWithoutAReaderAndShrinkWhenIdle(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := pair(t, stream.Config{})
	small := memlock.Used()
	for range 2 {
		data := random(256 << 10)
		check.Must(client.Write(data))
		if grown := memlock.Used() - small; grown < len(data) {
			t.Errorf("only %d more bytes are locked", grown)
		}
		got := make([]byte, len(data))
		check.Must(io.ReadFull(server, got))
		if !bytes.Equal(got, data) {
			t.Fatal("the data differs")
		}
		if testing.Short() {
			return
		}
		check.Eventually(t, "the buffers to shrink", func() bool { return memlock.Used() == small })
	}
}

// hoarder reads nothing until it has the given number of connections, and then
// echoes on all of them.
var hoarder = testenv.NewRole("hoarder", func(args []string) error {
	_, b := testenv.Devices()
	l := check.Must(stream.Listen(context.Background(), b.IPv4.String()+":0", stream.Config{Logger: slog.New(slog.DiscardHandler)}))
	fmt.Println("listening on", l.Addr().String())
	var conns []io.ReadWriter
	for range check.Must(strconv.Atoi(args[0])) {
		conns = append(conns, check.Must(l.Accept()))
	}
	ended := make(chan error)
	for _, c := range conns {
		go func() {
			_, err := io.Copy(c, c)
			ended <- err
		}()
	}
	var errs []error
	for range conns {
		errs = append(errs, <-ended)
	}
	return errors.Join(errs...)
})

func startHoarder(t *testing.T, conns int, limit int64) (*testenv.Process, string) {
	server := testenv.Start(t, testenv.Command{Role: hoarder, Args: []string{strconv.Itoa(conns)}, NonRoot: true, Memlock: limit})
	return server, server.WaitFor("listening on ")
}

// The first connections take all the spare memory and leave it full of unread
// data. The later ones need that memory.
func TestTwoHundredStreamsUnderTheUsualLimit(t *testing.T) {
	count, limit := 200, int64(8<<20)
	if testing.Short() {
		count, limit = 50, 2<<20
	}
	server, address := startHoarder(t, count, limit)
	greedy := int(limit * 5 / 8 / (256 << 10))
	conns, sent := make([]*stream.Conn, count), make([][]byte, count)
	for i := range conns {
		c, err := stream.Dial(t.Context(), address, across(stream.Config{}))
		if err != nil {
			t.Fatalf("connection %d: %v", i, err)
		}
		defer c.Close()
		conns[i], sent[i] = c, random(100)
		if i < greedy {
			sent[i] = random(256 << 10)
		}
		check.Must(c.Write(sent[i]))
	}
	for i, c := range conns {
		got := make([]byte, len(sent[i]))
		check.Must(io.ReadFull(c, got))
		if !bytes.Equal(got, sent[i]) {
			t.Errorf("connection %d echoed other bytes", i)
		}
		check.OK(t, c.Close())
	}
	if result := server.Wait(); result.Status != 0 {
		t.Errorf("the server ended with %+v", result)
	}
}

func TestAFullListenerSaysWhyInFull(t *testing.T) {
	_, address := startHoarder(t, 100, 128<<10)
	for range 100 {
		c, err := stream.Dial(t.Context(), address, across(stream.Config{}))
		if err != nil {
			check.Says(t, err, `"the listener's memlock limit of 131072 bytes has no room for another connection; raise it with ulimit -l"`)
			return
		}
		defer c.Close()
	}
	t.Error("no connection was refused")
}
