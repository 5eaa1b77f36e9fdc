package rpc

import (
	"log/slog"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/pool"
)

type countingDomain struct {
	link.Domain
	lasting           bool
	registered, freed int
}

func (d *countingDomain) Lasting() bool { return d.lasting }

func (d *countingDomain) Register(memory []byte) (*pool.Region, error) {
	d.registered++
	free := func() error {
		d.freed++
		return nil
	}
	return &pool.Region{Bytes: memory, Free: free}, nil
}

func TestRegistryLetsGoOfDomainsThatWontBeUsedAgain(t *testing.T) {
	var r registry
	check.Must(r.add(make([]byte, 100)))
	idle, failed := &countingDomain{lasting: true}, &countingDomain{}
	for _, d := range []*countingDomain{idle, failed, failed, idle} {
		r.attach(d, slog.Default())
		r.detach(d)
	}
	if idle.registered != 1 || idle.freed != 0 || failed.registered != 1 || failed.freed != 1 {
		t.Errorf("the idle domain has %+v, and the failed one %+v", *idle, *failed)
	}
	check.OK(t, r.close())
	if idle.freed != 1 || failed.freed != 1 {
		t.Errorf("they were freed %d and %d times", idle.freed, failed.freed)
	}
}
