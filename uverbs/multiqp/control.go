package multiqp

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

var errPeerClosed = errors.New("the peer closed the connection")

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
	i, generation, slot := splitID(completion.ID)
	switch {
	case !c.isCurrentLocked(i, generation): // its count of chunks received is final
	case completion.Status != work.Success:
		c.failLocked(i, completion.Status)
	case completion.Op.IsRecv():
		c.arriveLocked(i, completion)
	case slot == probeSlot:
		c.probePassedLocked(i)
	default:
		c.outgoing[slot].lane = nil
		c.lanes[i].sends--
		c.endOutageLocked()
	}
}

// reportLocked sends this end's state.
func (c *Conn) reportLocked() {
	c.reported = c.state
	c.encoded = c.state.Append(c.encoded[:0])
	_ = c.group.tcp.SetWriteDeadline(time.Now().Add(c.group.config.Timeout)) // fails only as the write does
	// Any other failure reaches handleReports too, after the peer's last report.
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
		if err := c.applyLaneLocked(i, report.Lanes[i]); err != nil {
			return fmt.Errorf("the peer broke the protocol on QP %d: %w", i, err)
		}
	}
	c.postQueuedLocked()
	return nil
}

func (c *Conn) applyLaneLocked(i int, peer wire.Lane) error {
	l := &c.lanes[i]
	fresh := peer.Received - l.peer.Received
	if int64(fresh) > int64(len(l.unreported)) {
		return fmt.Errorf("it reports %d more chunks, of %d sent", fresh, len(l.unreported))
	}
	if peer.Generation < l.peer.Generation {
		return fmt.Errorf("it went back from generation %d to %d", l.peer.Generation, peer.Generation)
	}
	l.unreported = l.unreported[fresh:]
	if fresh > 0 && c.anyWorksLocked() {
		c.endOutageLocked()
	}
	if peer.Generation > c.state.Lanes[i].Generation {
		c.replaceLocked(i, peer.Generation, errFailedAtPeer)
	}
	l.peer = peer
	if peer.Generation > l.postedIn {
		c.resent += uint64(len(l.unreported))
		c.queue = slices.Insert(c.queue, 0, l.unreported...)
		l.unreported = nil
	}
	c.probeLocked(i)
	return nil
}
