// Package mappings finds out why the kernel refused to pin some of this
// process's memory. The kernel says only EFAULT, whatever the cause.
package mappings

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// mapping is a line of /proc/self/maps.
type mapping struct {
	start, end                 uint64
	readable, writable, shared bool
	path                       string
}

func parse(maps string) []mapping {
	var all []mapping
	for line := range strings.Lines(maps) {
		var m mapping
		var rights string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &m.start, &m.end, &rights); err != nil {
			continue
		}
		m.readable = strings.Contains(rights, "r")
		m.writable = strings.Contains(rights, "w")
		m.shared = strings.Contains(rights, "s")
		if slash := strings.IndexByte(line, '/'); slash >= 0 {
			m.path = strings.TrimSuffix(line[slash:], "\n")
		}
		all = append(all, m)
	}
	return all
}

// WhyNotPinned returns the cause and its remedy, for length bytes from start on
// that a device was to read or, with write set, also write.
func WhyNotPinned(start, length uint64, write bool) string {
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		return "the kernel can't pin this kind of mapping, and /proc/self/maps, which would tell why, can't be read"
	}
	return explain(parse(string(maps)), start, start+length, write, hasPage)
}

func explain(all []mapping, start, end uint64, write bool, hasPage func(address uint64) bool) string {
	// These two refusals depend on the kernel, so a certain cause comes first.
	likely := "the kernel can't pin this kind of mapping"
	next := start
	for _, m := range all {
		if m.end <= next || next >= end {
			continue
		}
		if m.start > next {
			break
		}
		next = min(m.end, end)
		switch {
		case !m.readable && !m.writable:
			return "the memory is mapped without access: map it with PROT_READ"
		case write && !m.writable:
			return "the memory is read-only, and the access flags let the device write it: map it with PROT_WRITE, or ask for RemoteRead alone"
		case m.path != "" && !hasPage(next-1):
			return fmt.Sprintf("the mapping reaches past the end of the file %q, or that is a device's memory: "+
				"extend the file first, or use RegisterDMABuf", m.path)
		case m.shared && !m.writable:
			likely = fmt.Sprintf("the memory is a read-only shared mapping of the file %q, and this kernel pins only what it could write: "+
				"map it with PROT_WRITE, or with MAP_PRIVATE, which copies it", m.path)
		case m.shared && write && !isInMemory(m.path):
			likely = fmt.Sprintf("the memory is a shared mapping of the file %q, and this kernel lets no device write to a file on a disk: "+
				"put the file in /dev/shm or on hugetlbfs, or receive into other memory and write the file from that", m.path)
		}
	}
	if next < end {
		return fmt.Sprintf("nothing is mapped at byte %d of the memory", next-start)
	}
	return likely
}

// isInMemory reports whether a file has no disk behind it.
func isInMemory(path string) bool {
	var system unix.Statfs_t
	if unix.Statfs(path, &system) != nil { // it has no name, or no longer
		return strings.HasPrefix(path, "/memfd:") || strings.HasPrefix(path, "/SYSV") || strings.HasPrefix(path, "/dev/")
	}
	return system.Type == unix.TMPFS_MAGIC || system.Type == unix.HUGETLBFS_MAGIC
}

// hasPage reports whether ordinary memory backs an address. A load could raise
// SIGBUS, so the kernel does the reading.
func hasPage(address uint64) bool {
	var into byte
	local := []unix.Iovec{{Base: &into, Len: 1}}
	_, err := unix.ProcessVMReadv(os.Getpid(), local, []unix.RemoteIovec{{Base: uintptr(address), Len: 1}}, 0)
	return !errors.Is(err, unix.EFAULT)
}
