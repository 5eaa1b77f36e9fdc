package connectx

import (
	"errors"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// An eq is an event queue, which raises an interrupt when it is armed.
type eq struct {
	buffer
	bus      Bus
	logSize  uint64
	uar      uint32
	vector   int
	events   uint64 // a bit for each type that it takes, besides completions
	produced uint32
	armed    bool
}

func (c *Card) createEQ(in, out []byte) error {
	context := ifc.CreateEQInEQContextEntry.From(in)
	e := &eq{
		bus:     c.Bus,
		logSize: ifc.EQCLogEQSize.Get(context),
		uar:     ifc.EQCUARPage.Get32(context),
		vector:  int(ifc.EQCIntr.Get(context)),
		events:  be.Uint64(ifc.CreateEQInEventBitmask.Copy(in)),
	}
	if err := errors.Join(checkSize(e.logSize, logMaxCQSize), c.uars.check(e.uar)); err != nil {
		return err
	}
	var err error
	e.buffer, err = c.newBuffer(ifc.CreateEQInPAS.From(in), ifc.EQCLogPageSize.Get(context), 0, entrySize<<e.logSize)
	if err == nil {
		_, err = c.eqs.add(e, out)
	}
	return err
}

func checkSize(logSize, logLimit uint64) error {
	if logSize > logLimit {
		return refuse(ifc.StatusBadParamErr, "a size of 2^%d is over 2^%d", logSize, logLimit)
	}
	return nil
}

func (c *Card) eqFor(kind uint64) *eq {
	for _, e := range c.eqs.items {
		if e.events>>kind&1 != 0 {
			return e
		}
	}
	return nil
}

// event tells the driver something, if it has asked for that kind.
func (c *Card) event(kind, subtype uint64, fill func(data []byte)) {
	if e := c.eqFor(kind); e != nil {
		e.post(kind, subtype, fill)
	}
}

// queueEvent is an event about a queue pair or an SRQ.
func (c *Card) queueEvent(kind uint64, number uint32) {
	c.event(kind, 0, func(data []byte) { ifc.EQEQPSRQQPSRQN.Set32(data, number) })
}

func (e *eq) post(kind, subtype uint64, fill func(data []byte)) {
	var entry [entrySize]byte
	ifc.EQEType.Set(entry[:], kind)
	ifc.EQESubType.Set(entry[:], subtype)
	fill(ifc.EQEData.From(entry[:]))
	ifc.EQEOwner.Set32(entry[:], e.produced>>e.logSize&1)
	e.publish(uint64(e.produced)%(1<<e.logSize)*entrySize, &entry)
	e.produced++
	e.interrupt()
}

func (e *eq) arm(consumed uint32) {
	e.armed = true
	if consumed != e.produced&mask24 {
		e.interrupt()
	}
}

func (e *eq) interrupt() {
	if e.armed {
		e.armed = false
		e.bus.Interrupt(e.vector)
	}
}
