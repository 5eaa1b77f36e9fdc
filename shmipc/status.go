//go:build linux

package shmipc

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
)

// Status describes a segment. Under load its figures are of slightly different
// moments.
type Status struct {
	Name string `json:"name"`
	Path string `json:"path"`
	// Version is that of the layout.
	Version  int      `json:"version"`
	Bytes    int64    `json:"bytes"`
	Geometry Geometry `json:"geometry"`
	// Stale means that no process has the segment open. The next to open it
	// makes it anew.
	Stale bool `json:"stale"`

	SlotsFree   int `json:"slots_free"`
	SlotsTotal  int `json:"slots_total"`
	NodesFree   int `json:"nodes_free"`
	NodesTotal  int `json:"nodes_total"`
	BlocksFree  int `json:"blocks_free"`
	BlocksTotal int `json:"blocks_total"`

	// Services are the ids of live servers, in order.
	Services []ServiceStatus `json:"services"`
	// Owners are the segment's members, and dead ones not yet cleared away.
	Owners []OwnerStatus `json:"owners"`
}

// ServiceStatus describes a registered id.
type ServiceStatus struct {
	ID uint32 `json:"id"`
	// Owner and PID are those of its server.
	Owner uint32 `json:"owner"`
	PID   int    `json:"pid"`
}

// OwnerStatus describes a member of a segment.
type OwnerStatus struct {
	ID uint32 `json:"id"`
	// PID is the process's id in its own pid namespace.
	PID   int  `json:"pid"`
	Alive bool `json:"alive"`
	// Slots, Nodes and Blocks are what it holds as a client.
	Slots  int `json:"slots"`
	Nodes  int `json:"nodes"`
	Blocks int `json:"blocks"`
	// Pending and InService count the calls to it as a server.
	Pending   int `json:"pending"`
	InService int `json:"in_service"`
}

// Inspect describes the segment called name in dir, or in /dev/shm if dir is
// empty. It only reads the file, and doesn't join the segment.
func Inspect(dir, name string) (Status, error) {
	status, err := inspect(dir, name)
	if err != nil {
		return Status{}, fmt.Errorf("shmipc: inspect %q: %w", name, err)
	}
	return status, nil
}

func inspect(dir, name string) (Status, error) {
	path, err := segmentPath(dir, name)
	if err != nil {
		return Status{}, err
	}
	f, err := openSegmentFile(path, os.O_RDONLY)
	if errors.Is(err, fs.ErrNotExist) {
		return Status{}, fmt.Errorf("no process has it open: %w", err)
	}
	if err != nil {
		return Status{}, err
	}
	defer f.Close()
	l, err := f.readLayout()
	if err != nil && !f.held(memberLocks, toEnd) {
		return Status{}, fmt.Errorf("%w; no process has it open, and the next to do so makes it anew", err)
	}
	if err != nil {
		return Status{}, err
	}
	snapshot := make([]byte, l.at.Data)
	if _, err := f.ReadAt(snapshot, 0); errors.Is(err, io.EOF) {
		return Status{}, corruptf("its file was truncated")
	} else if err != nil {
		return Status{}, err
	}
	v := newView(l, snapshot)
	status := v.status(func(id memberID) bool { return f.held(int64(id), 1) })
	status.Name, status.Path = name, path
	status.Stale = !f.held(useLock, toEnd)
	return status, nil
}

func (v *view) status(locked func(memberID) bool) Status {
	st := Status{
		Version: layoutVersion, Bytes: int64(v.at.End), Geometry: v.size,
		SlotsFree: v.size.Slots, SlotsTotal: v.size.Slots,
		NodesFree: v.size.Nodes, NodesTotal: v.size.Nodes,
		BlocksFree: v.size.Blocks, BlocksTotal: v.size.Blocks,
		Services: []ServiceStatus{}, Owners: []OwnerStatus{},
	}
	index := map[memberID]int{}
	for i := range v.size.Members {
		m := v.members[i]
		if id := memberID(m.entry.Load() & memberIDMask); id != 0 {
			index[id] = len(st.Owners)
			st.Owners = append(st.Owners, OwnerStatus{ID: uint32(id), PID: int(m.pid.Load()), Alive: v.alive(id) && locked(id)})
		}
	}
	owner := func(id memberID) *OwnerStatus {
		if i, ok := index[id]; ok {
			return &st.Owners[i]
		}
		return &OwnerStatus{}
	}
	for i := range v.size.Slots {
		if id := memberID(v.slot(i).owner.Load()); id != 0 {
			st.SlotsFree--
			owner(id).Slots++
		}
	}
	v.nodeMap.holders(func(id memberID, n int) { st.NodesFree -= n; owner(id).Nodes += n })
	v.dataMap.holders(func(id memberID, n int) { st.BlocksFree -= n; owner(id).Blocks += n })
	for i := range v.nodes {
		if state := v.nodes[i].load(); state.phase() == phaseRequested {
			owner(state.server()).Pending++
		} else if state.phase() == phaseInService {
			owner(state.server()).InService++
		}
	}
	for i := range v.services {
		e := serviceEntry(v.services[i].Load())
		if o := owner(e.owner()); o.Alive {
			st.Services = append(st.Services, ServiceStatus{ID: e.id(), Owner: o.ID, PID: o.PID})
		}
	}
	slices.SortFunc(st.Services, func(a, b ServiceStatus) int { return cmp.Compare(a.ID, b.ID) })
	return st
}
