// Package conformance runs every verb on a device, in loopback or towards a
// second device, and checks the data. It is what "rpctool selftest" runs.
//
// It expects what the InfiniBand specification asks for. Other statuses are
// accepted only from a device whose attributes say that it gives them.
package conformance

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// caseTimeout is far above the seconds that a card may take to give up retrying.
const caseTimeout = 20 * time.Second

// A Case is one behaviour to check.
type Case struct {
	// Name is a group and a subject, such as "rc/write".
	Name string
	run  func(*rig)
}

// Cases returns the whole suite.
func Cases() []Case {
	return slices.Concat(
		messageCases(uverbs.RC), readAndAtomicCases(), messageCases(uverbs.UC), messageCases(uverbs.UD), datagramCases(),
		queueCases(), windowCases(), xrcCases(), failureCases())
}

// An Outcome is how a Case ended.
type Outcome string

// The outcomes. Unsupported means that the device lacks what the Case needs,
// and NotOffered that it lacks the Case's whole transport, which is optional.
const (
	Passed      Outcome = "passed"
	Failed      Outcome = "failed"
	Unsupported Outcome = "unsupported"
	NotOffered  Outcome = "not offered"
)

// A Result reports on one Case.
type Result struct {
	Name    string  `json:"name"`
	Outcome Outcome `json:"outcome"`
	// Detail says why the Case did not pass.
	Detail string `json:"detail,omitempty"`
}

// A Suite runs cases from one address to another, one at a time.
type Suite struct {
	// TOS is the traffic class of all that the cases send.
	TOS uint8

	requester, responder port
}

type port struct {
	address uverbs.Address
	device  *uverbs.Context
}

// Open opens the devices of two addresses of this host. For loopback, give the
// same one twice.
func Open(requester, responder uverbs.Address) (*Suite, error) {
	a, err := uverbs.Open(requester.Device)
	if err != nil {
		return nil, err
	}
	b, err := uverbs.Open(responder.Device)
	if err != nil {
		return nil, errors.Join(err, a.Close())
	}
	return &Suite{requester: port{requester, a}, responder: port{responder, b}}, nil
}

// Close closes the devices.
func (s *Suite) Close() error {
	return errors.Join(s.requester.device.Close(), s.responder.device.Close())
}

// Run runs a case on objects of its own, and frees them.
func (s *Suite) Run(ctx context.Context, c Case) Result {
	ctx, cancel := context.WithTimeoutCause(ctx, caseTimeout, fmt.Errorf("nothing came within %v", caseTimeout))
	defer cancel()
	r := &rig{ctx: ctx, suite: s, random: rand.NewChaCha8([32]byte{})}
	switch err := errors.Join(r.run(c), r.close()); {
	case err == nil:
		return Result{Name: c.Name, Outcome: Passed}
	case errors.Is(err, errNoXRC):
		return Result{c.Name, NotOffered, err.Error()}
	case errors.Is(err, errors.ErrUnsupported):
		return Result{c.Name, Unsupported, err.Error()}
	default:
		return Result{c.Name, Failed, err.Error()}
	}
}
