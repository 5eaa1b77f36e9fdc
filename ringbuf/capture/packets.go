package capture

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/goverbs/goverbs/ringbuf/capture/internal/place"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

const (
	// After an end mark, one of several senders may still have packets to send.
	// The observation ends after so much silence, or longer if one has not
	// been heard at all.
	endSilence    = 200 * time.Millisecond
	sourceSilence = time.Second

	// maxUntimed packets may say that their time is unknown, and be corrupt.
	maxUntimed = 2
)

// errNewStream ends an observation whose packets go on in another.
var errNewStream = errors.New("another stream has begun")

// A receivedPacket has been read, and not yet placed.
type receivedPacket struct {
	place.Packet
	address int     // which of the receiver's it came to
	err     error   // why it has no position; ErrEnd for an end mark
	mark    endMark // of the capture protocol, if it is one
}

var errWrongLength = errors.New("it has the wrong length")

// read fills in p from a packet's length, its leading bytes, and those to be
// stored.
func (r *Receiver) read(p *receivedPacket, length int, header, stored []byte) {
	if length == endMarkSize {
		if mark, ok := parseEndMark(header); ok {
			p.mark, p.err = mark, ErrEnd
			return
		}
	}
	if length != r.cfg.PacketSize && (r.format.PlaceSize == 0 || length > len(header)) {
		p.err = errWrongLength
		if !r.warnedOfLength {
			slog.Warn("leaving out packets of the wrong length", "got", length, "want", r.cfg.PacketSize)
		}
		r.warnedOfLength = true
		return
	}
	at, err := r.format.Locate(header, p.address)
	if err == nil {
		err = r.format.verify(&at)
	}
	p.err, p.mark = err, endMark{}
	p.Number, p.Place = at.Time, at.Place
	p.Bits = cmp.Or(at.Bits, 64)
	p.Data = stored
	if r.format.PlaceSize > 0 {
		p.Data, p.Offset = at.Payload, at.Offset
	}
}

// An assembler makes one observation of packets, in any mode but ModeWrite.
type assembler struct {
	*Receiver
	placer *place.Placer
	ticker ticker

	// Packets without numbers are numbered here, as they arrive.
	numbered bool
	indexed  bool // or by the sender, beside each packet
	next     uint64

	connected    bool // so an end mark can't be left over from the last stream
	ended        bool
	addresses    []addressState
	since, heard time.Time // of the first packet, and of the latest
	models       [][]byte  // by place, for Format.Fill
	anyModel     []byte

	wrongLength, refused, untimed, behindEnd, lost int64

	verified bool  // the sender's count has been compared with ours
	failure  error // ends the run, once the observation is delivered
}

type addressState uint8

const (
	unheard addressState = iota
	sending
	done
)

func newAssembler(r *Receiver, depth int, scratch []byte) *assembler {
	ring := r.sink.ring
	a := &assembler{Receiver: r, numbered: r.cfg.numbered(), addresses: make([]addressState, len(r.addrs))}
	cfg := place.Config{
		Blocks: ring.Blocks(), BlockSize: ring.BlockSize(), PlaceSize: r.layout.placeSize, Places: r.format.Places, Step: r.format.Step,
		Depth: depth, First: r.format.First, Resume: r.timebase.resume, Due: r.timebase.stepsDue, Scratch: scratch, Drop: r.cfg.Drop,
	}
	if !a.numbered {
		cfg.First = new(uint64)
	}
	if r.format.Fill != nil {
		a.models = make([][]byte, r.format.Places)
		cfg.Fill = a.fill
	}
	a.placer = place.New(r.sink, cfg)
	return a
}

func (a *assembler) count(total *Stats) {
	c := &a.placer.Counts
	total.Packets += c.Placed
	total.Moved += c.Moved
	total.Missing += c.Missing
	total.Dropped += c.Dropped
	total.Late += c.Late + a.behindEnd
	total.Duplicates += c.Duplicates
	total.Stray += c.Stray + a.refused
	total.WrongLength += a.wrongLength
	total.Lost += a.lost
}

// admit reports whether a packet is to be placed, and otherwise deals with it.
func (a *assembler) admit(p *receivedPacket) (bool, error) {
	if p.err != nil {
		return false, a.leaveOut(p)
	}
	if a.ended {
		a.behindEnd++
		return false, nil
	}
	if !a.placer.Started() {
		if err := a.noteFirst(p); err != nil {
			return false, err
		}
	}
	if !a.numbered {
		p.Number = a.next
		p.Arrived = 0
		a.next++
	}
	if a.models != nil && a.models[p.Place] == nil {
		a.anyModel = bytes.Clone(p.Data[:min(len(p.Data), cmp.Or(a.format.HeaderSize, len(p.Data)))])
		a.models[p.Place] = a.anyModel
	}
	return true, nil
}

// noteSending follows the placing of a packet. One that belongs to the stream
// shows that its address goes on, whatever end mark came before.
func (a *assembler) noteSending(address int) {
	if !a.placer.OutOfStep() {
		a.addresses[address] = sending
	}
}

func (a *assembler) noteFirst(p *receivedPacket) error {
	a.since = time.Now()
	if p.Arrived != 0 { // it may have been queued for long
		a.since = a.since.Add(p.Arrived - steadyNow())
	}
	if a.numbered {
		return nil
	}
	err := a.timebase.checkUnclaimed()
	a.timebase.claim()
	return err
}

func (a *assembler) fill(data []byte, number uint64, index int) {
	model := a.models[index]
	if model == nil {
		model = a.anyModel
	}
	a.format.Fill(data, Position{Time: number, Place: index}, model)
}

func (a *assembler) leaveOut(p *receivedPacket) error {
	switch {
	case errors.Is(p.err, ErrNoData):
	case errors.Is(p.err, ErrEnd):
		return a.endFrom(p.address, p.mark)
	case errors.Is(p.err, errWrongLength):
		a.wrongLength++
		if a.cfg.Mode == ModeSend { // it can only be the sender's, so it leaves a gap
			a.next++
		}
	default:
		if a.refused == 0 {
			slog.Warn("leaving out a stray packet, and counting any more", "reason", p.err)
		}
		a.refused++
		if errors.Is(p.err, ErrTimeUnknown) {
			a.untimed++
			if a.untimed > maxUntimed {
				return p.err
			}
		}
	}
	return nil
}

// endFrom takes the end of the stream that came to one address.
func (a *assembler) endFrom(address int, mark endMark) error {
	started := a.placer.Started()
	if a.ended || !started && !a.connected {
		return nil
	}
	a.addresses[address] = done
	a.ended = a.connected || a.format.Places == 1 && len(a.addresses) == 1
	switch {
	case !started:
		return nil
	case a.indexed:
		mark.next = uint64(mark.count)
	case !a.numbered:
		mark.next = a.next
		a.compareCounts(mark.count)
	case !mark.numbered || a.cfg.Format != nil:
		return nil
	}
	err := a.placer.EndBefore(mark.next)
	if a.numbered && a.ended && a.format.Places == 1 {
		a.lost = max(mark.count-a.placer.Covered(), 0)
		a.checkStart(a.lost)
	}
	return err
}

// compareCounts checks that no packet without a number was lost.
func (a *assembler) compareCounts(sent int64) {
	if sent == 0 {
		return
	}
	a.verified = true
	a.lost = max(sent-int64(a.next), 0)
	if sent != int64(a.next) && !a.cfg.ArrivalOrder {
		a.failure = fmt.Errorf("%w: %d packets without sequence numbers were sent and %d arrived, so some are stored at the wrong time",
			ErrTimeUnknown, sent, a.next)
	}
}

// checkStart takes the number of packets that the sender is known to have sent
// before the first to arrive. There must be none, if that was taken for the one
// at UTC_START.
func (a *assembler) checkStart(before int64) {
	if before > 0 && a.failure == nil && a.timebase.fixed && a.format.First == nil && a.timebase.resume == nil {
		a.failure = fmt.Errorf("%w: the sender began %d packet(s) before the first to arrive, which was stored at UTC_START; "+
			"give the number at UTC_START (--seq-first, or --timestamp-first)", ErrTimeUnknown, before)
	}
}

// advance publishes what it can, after a round of receiving.
func (a *assembler) advance(ctx context.Context, busy bool) error {
	now := time.Now()
	if busy {
		a.heard = now
	}
	silence := now.Sub(a.heard)
	if a.placer.Started() && a.sink.opened > 0 {
		quiet := silence >= sourceSilence || silence >= tick && a.format.Places == 1
		if err := a.begin(ctx); err != nil {
			return err
		}
		if err := a.placer.Publish(quiet); err != nil {
			return err
		}
	}
	if slices.Contains(a.addresses, done) && !slices.Contains(a.addresses, sending) {
		a.ended = a.ended || silence >= sourceSilence || silence >= endSilence && a.placer.HeardAll()
	}
	return a.explainBreak(a.placer.Broken())
}

func (a *assembler) begin(ctx context.Context) (err error) {
	if a.sink.begun {
		return nil
	}
	var h *dada.Header
	if a.numbered {
		h, err = a.timebase.headerFor(a.placer, a.since)
	} else {
		_, skipped := a.placer.Origin()
		h, err = a.timebase.headerAt(a.since, skipped*a.timebase.stepBytes)
	}
	if err != nil {
		return err
	}
	return a.sink.begin(ctx, h)
}

// explainBreak decides whether a stream that has left its observation can go on
// in another.
func (a *assembler) explainBreak(broken error) error {
	switch {
	case broken == nil:
		return nil
	case !a.timebase.fixed:
	case errors.Is(broken, place.ErrBehindClock):
		return fmt.Errorf("%w: %w; give a recent UTC_START and the number at that, or leave it unset to stamp each observation", ErrTimeUnknown, broken)
	case errors.Is(broken, place.ErrWrapped):
		return fmt.Errorf("%w: %w; use wider numbers, or leave UTC_START unset to stamp each observation", ErrTimeUnknown, broken)
	case !a.placer.Started():
		return fmt.Errorf("%w: the sender's numbers don't go on from those already captured under this UTC_START, as after a restart; "+
			"capture under a new one, or leave it unset to stamp each observation", ErrTimeUnknown)
	}
	return fmt.Errorf("%w: %w", errNewStream, broken)
}

func (a *assembler) finish(ctx context.Context) error {
	a.ticker.stop()
	a.placer.Stop()
	if a.numbered && a.placer.Broken() == nil {
		a.checkStart(a.placer.BeforeOrigin())
	}
	if a.timebase.fixed && a.numbered {
		a.timebase.resume = a.placer.Resume()
	}
	if err := a.catchUp(ctx); err != nil {
		return err
	}
	if !a.sink.begun {
		a.placer.Abandon()
		return errors.Join(a.failure, a.sink.end(ctx, 0))
	}
	n, err := a.placer.Finish()
	if err != nil {
		return err
	}
	return errors.Join(a.failure, a.sink.end(ctx, n))
}

// catchUp waits for room for all that has arrived.
func (a *assembler) catchUp(ctx context.Context) error {
	for more := a.placer.Started(); more; {
		if a.sink.opened > 0 {
			if err := a.begin(ctx); err != nil {
				return err
			}
			if done, err := a.placer.CatchUp(); done || err != nil {
				return err
			}
		}
		var err error
		if more, err = a.sink.awaitLast(ctx, a.cfg.Drop); err != nil {
			return err
		}
	}
	return nil
}
