package multiqp

import (
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

func TestASlowPeerHearsTheLastReport(t *testing.T) {
	client, server := connect(t, quick, quick)
	check.OK(t, client.group.tcp.SetWriteBuffer(1<<20))
	server.mu.Lock() // it stops reading
	client.mu.Lock()
	for range 2 { // the peer's kernel makes more room at first
		for unsentBytes(t, client) < 64<<10 {
			client.reportLocked()
		}
		time.Sleep(100 * time.Millisecond)
	}
	client.endLocked(errors.New("the reason"))
	client.mu.Unlock()
	time.Sleep(20 * time.Millisecond)
	server.reportLocked() // and the client has stopped too
	unsent := unsentBytes(t, client)
	closed := background(client.Close)
	time.Sleep(100 * time.Millisecond)
	server.mu.Unlock()

	<-server.ended
	check.Says(t, server.end(nil), "the reason")
	check.OK(t, closed())
	if unsent == 0 {
		t.Error("the last report did not have to wait")
	}
}

func unsentBytes(t *testing.T, c *Conn) (n int) {
	raw := check.Must(c.group.tcp.SyscallConn())
	check.OK(t, raw.Control(func(fd uintptr) { n = check.Must(unix.IoctlGetInt(int(fd), unix.SIOCOUTQNSD)) }))
	return n
}
