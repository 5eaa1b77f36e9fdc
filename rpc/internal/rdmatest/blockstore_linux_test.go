package rdmatest

import (
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/testenv"
)

const blockStore = "../../../examples/blockstore"

func emptyImage(t *testing.T) string {
	image := filepath.Join(t.TempDir(), "disk.img")
	check.OK(t, os.WriteFile(image, nil, 0o600))
	check.OK(t, os.Truncate(image, 4<<20))
	return image
}

func wantBlocks(t *testing.T, program, url, want string) {
	t.Helper()
	read := testenv.Command{Path: program, Args: []string{"read", url, "3", strconv.Itoa(len(want) >> 12)}}
	if got := testenv.Run(t, read).Stdout; got != want {
		t.Errorf("%d bytes came from %s, and differ from the %d written", len(got), url, len(want))
	}
}

func TestBlockStoreExample(t *testing.T) {
	program := testenv.Build(t, blockStore)
	server, url := startServer(t, testenv.Command{Path: program, Args: []string{"serve", "rdma://localhost:0", emptyImage(t)}})
	data := string(suite.Pattern(1<<20+4<<10, 0)) // the largest call, and then the smallest
	testenv.Run(t, testenv.Command{Path: program, Args: []string{"write", url, "3"}, Stdin: strings.NewReader(data)})
	wantBlocks(t, program, url, data)
	stop(t, server)
}

func TestBlockStoreSurvivesAKilledReplica(t *testing.T) {
	program := testenv.Build(t, blockStore)
	_, device := testenv.Devices()
	var urls []string
	for i := range uint16(3) {
		urls = append(urls, "rdma://"+netip.AddrPortFrom(device.IPv4, 7481+i).String())
	}
	var commands []testenv.Command
	var replicas []*testenv.Process
	for i, url := range urls {
		commands = append(commands, testenv.Command{Path: program, Args: slices.Concat([]string{"serve", url, emptyImage(t)}, urls[:i], urls[i+1:])})
		replicas = append(replicas, testenv.Start(t, commands[i]))
	}
	for _, replica := range replicas {
		replica.WaitFor("caught up")
	}

	// The writer reads 1 MiB once it has stored the last, so feed paces it.
	stdin, pipe, err := os.Pipe()
	check.OK(t, err)
	defer stdin.Close()
	defer pipe.Close()
	writer := testenv.Start(t, testenv.Command{Path: program, Args: []string{"write", strings.Join(urls, ","), "3"}, Stdin: stdin})
	data := string(suite.Pattern(3<<20, 0))
	check.OK(t, pipe.SetWriteDeadline(time.Now().Add(check.Patience)))
	feed := func(mebibyte int) {
		_, err := io.WriteString(pipe, data[mebibyte<<20:][:1<<20])
		check.OK(t, err)
	}
	feed(0)
	replicas[0].Signal(syscall.SIGKILL)
	replicas[0].Wait()
	feed(1)
	feed(2)
	replicas[0] = testenv.Start(t, commands[0])
	pipe.Close()
	if r := writer.Wait(); r.Status != 0 {
		t.Fatalf("the writer ended with status %d", r.Status)
	}
	replicas[0].WaitFor("caught up")
	for i, replica := range replicas {
		wantBlocks(t, program, urls[i], data)
		stop(t, replica)
	}
}
