// Package doctor finds out whether RDMA can work on this host and towards a
// peer, and if not, why. It changes no setting. Its JSON form is rpctool's.
package doctor

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/goverbs/goverbs/internal/tool/inventory"
	"github.com/goverbs/goverbs/rpc"
)

// Config says what the host should be fit for.
type Config struct {
	Peer    string        // the URL of an RPC server; optional
	Timeout time.Duration // of each probe of the peer
	RPC     rpc.Config

	SharedMemory int64 // bytes wanted in /dev/shm
	RingBlock    int64 // bytes in a block of a PSRDADA ring
	RingBlocks   int
}

// A Level tells how bad a finding is.
type Level string

// The levels.
const (
	OK      Level = "ok"
	Warning Level = "warning" // RDMA works, but some use of it won't
	Failure Level = "failure"
)

// A Finding is the outcome of one check. One that is not OK has a Why and a Fix.
type Finding struct {
	ID    string `json:"id"`
	Level Level  `json:"level"`
	Seen  string `json:"seen"`
	Why   string `json:"why,omitempty"`
	Fix   string `json:"fix,omitempty"`
}

// A Report is OK if no finding is a Failure.
type Report struct {
	OK       bool      `json:"ok"`
	Findings []Finding `json:"findings"`
}

type exam struct {
	Config
	findings []Finding
	devices  []inventory.Device
}

// Run makes every check that the findings before it leave possible.
func Run(ctx context.Context, cfg Config) Report {
	e := &exam{Config: cfg}
	if e.checkKernel() && e.checkDevices() {
		e.checkNamedGID()
		e.checkCM()
		e.checkManagementQPs()
		e.checkInterfaceMTUs()
		e.checkListeners()
		e.checkClass()
	}
	e.checkMemlock()
	e.checkSharedMemory()
	e.checkSystemV()
	if e.Peer != "" {
		e.checkPeer(ctx)
	}
	return Report{OK: !e.failed(), Findings: e.findings}
}

func (e *exam) failed() bool {
	return slices.ContainsFunc(e.findings, func(f Finding) bool { return f.Level == Failure })
}

func (e *exam) add(f Finding) { e.findings = append(e.findings, f) }

func (e *exam) pass(id, format string, args ...any) {
	e.add(Finding{ID: id, Level: OK, Seen: fmt.Sprintf(format, args...)})
}
