// Package monitor samples the traffic, errors and objects of all RDMA devices,
// whatever their driver, without opening any. Its JSON form is rpctool top's.
package monitor

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/nldev"
)

// A Sample is the state of the devices at one moment.
type Sample struct {
	Time    time.Time `json:"time"`
	Seconds float64   `json:"interval_s"` // over which the rates were measured
	Ports   []Port    `json:"ports"`
	Owners  []Owner   `json:"processes"`
}

// A Port has the counters of one port, and their rates since the last sample.
type Port struct {
	Device string `json:"device"`
	Port   int    `json:"port"`
	// Interface is set if the driver counts no bytes. The byte rates are then
	// those of this interface, and include its other traffic.
	Interface string `json:"bytes_from_interface,omitempty"`

	TxBytes   float64 `json:"tx_bytes_per_s"`
	RxBytes   float64 `json:"rx_bytes_per_s"`
	TxPackets float64 `json:"tx_packets_per_s"`
	RxPackets float64 `json:"rx_packets_per_s"`

	Errors   []ErrorCounter    `json:"errors"` // those that are not zero
	Counters map[string]uint64 `json:"counters"`

	txBytes, rxBytes uint64
}

// An ErrorCounter counts something that should not happen.
type ErrorCounter struct {
	Name  string  `json:"name"`
	Total uint64  `json:"total"`
	Rate  float64 `json:"per_s"`
}

// An Owner is a process, or with PID 0 the kernel, and what it holds on a device.
type Owner struct {
	Device  string `json:"device"`
	PID     int    `json:"pid"`
	Command string `json:"command"`
	PDs     int    `json:"pds"`
	QPs     int    `json:"qps"`
	CQs     int    `json:"cqs"`
	SRQs    int    `json:"srqs"`
	MRs     int    `json:"mrs"`
	MRBytes uint64 `json:"mr_bytes"`
	CMIDs   int    `json:"cm_ids"`
}

// Take samples the devices. Rates are measured from last, which may be nil.
func Take(last *Sample) (*Sample, error) {
	conn, err := nldev.Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	devices, err := conn.Devices()
	if err != nil {
		return nil, err
	}
	s := &Sample{Time: time.Now(), Ports: []Port{}, Owners: []Owner{}}
	for _, d := range devices {
		for number := range d.Ports {
			s.Ports = append(s.Ports, readPort(conn, d, number+1))
		}
	}
	for _, d := range devices {
		objects, err := conn.Objects(d.Index)
		if err != nil && !errors.Is(err, unix.EINVAL) { // as for a device that has just gone
			return nil, fmt.Errorf("%s: %w", d.Name, err)
		}
		s.Owners = append(s.Owners, owners(d.Name, objects)...)
	}
	if last != nil {
		s.Seconds = s.Time.Sub(last.Time).Seconds()
	}
	for i := range s.Ports {
		p := &s.Ports[i]
		p.measure(cmp.Or(last.Find(p.Device, p.Port), p), s.Seconds)
	}
	return s, nil
}

// Find returns a port of the sample, or nil.
func (s *Sample) Find(device string, port int) *Port {
	if s == nil {
		return nil
	}
	for i, p := range s.Ports {
		if p.Device == device && p.Port == port {
			return &s.Ports[i]
		}
	}
	return nil
}

func readPort(conn *nldev.Conn, d nldev.Device, number int) Port {
	p := Port{Device: d.Name, Port: number, Counters: map[string]uint64{}, Errors: []ErrorCounter{}}
	// Not every driver has counters of its own.
	if counters, err := conn.Counters(d.Index, number); err == nil {
		p.Counters = counters
	}
	// InfiniBand's standard counters, which cards have, are only in sysfs.
	dir := filepath.Join("/sys/class/infiniband", d.Name, "ports", strconv.Itoa(number))
	standard, _ := os.ReadDir(filepath.Join(dir, "counters"))
	for _, entry := range standard {
		p.Counters[entry.Name()] = readNumber(dir, "counters", entry.Name())
	}
	if words, ok := p.Counters["port_xmit_data"]; ok {
		p.txBytes, p.rxBytes = 4*words, 4*p.Counters["port_rcv_data"]
		return p
	}
	p.Interface = readText(dir, "../../parent")
	if p.Interface != "" {
		p.txBytes = readNumber("/sys/class/net", p.Interface, "statistics/tx_bytes")
		p.rxBytes = readNumber("/sys/class/net", p.Interface, "statistics/rx_bytes")
	}
	return p
}

// readText returns "" for a file that is absent.
func readText(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(text))
}

func readNumber(path ...string) uint64 {
	n, _ := strconv.ParseUint(readText(path...), 10, 64)
	return n
}

var errorCounter = regexp.MustCompile(`(^|_)err|duplicate|out_of|retrans|discard|dropped|link_downed`)

// Growth returns how far a counter has risen since before. One that was reset
// has not.
func (p *Port) Growth(before *Port, counter string) uint64 {
	return growth(before.Counters[counter], p.Counters[counter])
}

func growth(before, now uint64) uint64 { return now - min(before, now) }

func (p *Port) measure(before *Port, seconds float64) {
	rate := func(n uint64) float64 { return float64(n) / cmp.Or(seconds, 1) }
	p.TxBytes, p.RxBytes = rate(growth(before.txBytes, p.txBytes)), rate(growth(before.rxBytes, p.rxBytes))
	p.TxPackets = rate(cmp.Or(p.Growth(before, "port_xmit_packets"), p.Growth(before, "sent_pkts")))
	p.RxPackets = rate(cmp.Or(p.Growth(before, "port_rcv_packets"), p.Growth(before, "rcvd_pkts")))
	for _, name := range slices.Sorted(maps.Keys(p.Counters)) {
		if total := p.Counters[name]; total > 0 && errorCounter.MatchString(name) {
			p.Errors = append(p.Errors, ErrorCounter{name, total, rate(p.Growth(before, name))})
		}
	}
}

func owners(device string, objects []nldev.Object) []Owner {
	byPID := map[int]Owner{}
	for _, object := range objects {
		pid := object.PID
		if pid == 0 && object.Module == "" {
			pid = -1
		}
		o := byPID[pid]
		switch object.Kind {
		case nldev.PD:
			o.PDs++
		case nldev.QP:
			o.QPs++
		case nldev.CQ:
			o.CQs++
		case nldev.SRQ:
			o.SRQs++
		case nldev.MR:
			o.MRs++
			o.MRBytes += object.Bytes
		case nldev.CMID:
			o.CMIDs++
		}
		byPID[pid] = o
	}
	var all []Owner
	for _, pid := range slices.Sorted(maps.Keys(byPID)) {
		o := byPID[pid]
		o.Device = device
		o.PID = max(pid, 0)
		o.Command = "[kernel]"
		if pid != 0 {
			o.Command = cmp.Or(readText("/proc", strconv.Itoa(pid), "comm"), "[unknown]")
		}
		all = append(all, o)
	}
	return all
}
