package multiqp

// A queue pair that fails at either end is destroyed at both, and each reports
// that with its final count of chunks received. Only then are the rest sent
// again, so no chunk comes twice, and no late packet can reach a reused slot.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/uverbs/multiqp/internal/wire"
	"github.com/goverbs/goverbs/uverbs/work"
)

var (
	errPeerClosed   = errors.New("the peer closed the connection")
	errFailedAtPeer = errors.New("it failed at the peer's end")
)

// handleCompletions runs until the CQ is closed.
func (c *Conn) handleCompletions() {
	var completions [32]work.Completion
	for {
		n, err := c.group.cq.Wait(context.Background(), completions[:])
		if err != nil {
			_ = c.end(err)
			return
		}
		c.mu.Lock()
		for i := range completions[:n] {
			c.completeLocked(&completions[i])
		}
		c.postQueuedLocked()
		c.mu.Unlock()
		c.changed.Broadcast()
	}
}

func (c *Conn) completeLocked(completion *work.Completion) {
	switch qp, slot := splitID(completion.ID); {
	case c.err != nil || c.lanes[qp].stats.Err != nil: // its count is final
	case completion.Status != work.Success:
		c.retireLocked(qp, completion.Err())
	case completion.Op.IsRecv():
		c.arriveLocked(qp, completion)
	default:
		c.outgoing[slot].lane = nil
		c.lanes[qp].sends--
	}
}

// retireLocked destroys a queue pair, and ends the Conn if that was the last.
func (c *Conn) retireLocked(qp int, cause error) {
	l := &c.lanes[qp]
	l.stats.Err = cause
	if err := c.group.qps[qp].Close(); err != nil {
		c.endLocked(err)
		return
	}
	for slot := range c.outgoing {
		if c.outgoing[slot].lane == l {
			c.outgoing[slot].lane = nil
		}
	}
	c.state.Retired |= 1 << qp
	if int(c.state.Retired) == 1<<len(c.lanes)-1 {
		c.endLocked(fmt.Errorf("no QP is left of %d; the last: %w", len(c.lanes), cause))
		return
	}
	c.reportLocked()
	c.changed.Broadcast()
}

// reportLocked sends this end's state.
func (c *Conn) reportLocked() {
	c.reported, c.encoded = c.state, c.state.Append(c.encoded[:0])
	_ = c.group.tcp.SetWriteDeadline(time.Now().Add(c.group.config.Timeout)) // fails only as the write does
	// Any other failure reaches handleReports too, after the peer's last words.
	if err := c.group.write(c.encoded...); errors.Is(err, os.ErrDeadlineExceeded) {
		c.endLocked(fmt.Errorf("the peer has stopped reading from the TCP connection: %w", err))
	}
}

// handleReports runs until the Conn ends.
func (c *Conn) handleReports() {
	for {
		report, err := wire.ReadReport(c.group.tcp)
		if errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) {
			err = errPeerClosed
		}
		if err == nil {
			err = c.apply(&report)
		}
		if err != nil {
			_ = c.end(err)
			return
		}
	}
}

func (c *Conn) apply(report *wire.Report) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.changed.Broadcast()
	if report.Delivered < c.delivered || report.Delivered > c.next {
		return fmt.Errorf("the peer broke the protocol: it reports %d chunks as delivered, of %d sent", report.Delivered, c.next)
	}
	c.delivered = report.Delivered
	if report.Reason != "" {
		return fmt.Errorf("the peer gave up: %q", report.Reason)
	}
	for i := range c.lanes {
		l := &c.lanes[i]
		fresh := report.Received[i] - l.reported
		if int64(fresh) > int64(len(l.unreported)) {
			return fmt.Errorf("the peer broke the protocol: it reports %d more chunks on QP %d, of %d sent", fresh, i, len(l.unreported))
		}
		l.reported, l.unreported = report.Received[i], l.unreported[fresh:]
		if report.Retired>>i&1 == 0 {
			continue
		}
		if l.stats.Err == nil {
			c.retireLocked(i, errFailedAtPeer)
		}
		c.resent += uint64(len(l.unreported))
		c.queue, l.unreported = slices.Insert(c.queue, 0, l.unreported...), nil
	}
	c.postQueuedLocked()
	return nil
}
