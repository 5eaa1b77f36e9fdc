package doctor

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/memlock"
	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/rpc"
)

// What rpc locks on Soft-RoCE; a card's rings come on top. A test holds the
// first against rpc.
const (
	leastReceives, largestReceive = 4, 4096 // and a page, for the first connection
	bytesPerConnection            = 2048
)

func (e *exam) checkMemlock() {
	const fix = "sudo prlimit --pid $$ --memlock=unlimited   # lastingly: LimitMEMLOCK=infinity, or docker run --ulimit memlock=-1"
	limit := memlock.Limit()
	var least, pools int
	cfg := e.RPC.WithDefaults()
	for _, end := range []rpc.EndpointConfig{cfg.Client.EndpointConfig, cfg.Server.EndpointConfig} {
		page := unix.Getpagesize() // the unit in which memory is locked
		least = max(least, (leastReceives*min(end.MetadataBlockSize, largestReceive)+page-1)/page*page+page)
		pools = max(pools, end.MetadataPoolCapacity*end.MetadataBlockSize+end.DataPoolCapacity*end.DataBlockSize)
	}
	switch {
	case limit == memlock.Unlimited:
		e.pass("memlock", "this process may lock any amount of memory")
	case limit < least:
		e.add(Finding{
			ID: "memlock-low", Level: Failure, Fix: fix,
			Seen: fmt.Sprintf("the memlock limit is %s, and one RPC connection needs %s", cli.Bytes(limit), cli.Bytes(least)),
			Why:  "Memory that a device touches is locked, so registering it will fail.",
		})
	case limit < pools:
		e.add(Finding{
			ID: "memlock-low", Level: Warning, Fix: fix,
			Seen: fmt.Sprintf("the memlock limit is %s, and the RPC pools may grow to %s", cli.Bytes(limit), cli.Bytes(pools)),
			Why:  fmt.Sprintf("Calls of any size work, but the pools stay small, and at most %d connections fit.", limit/bytesPerConnection),
		})
	default:
		e.pass("memlock", "the memlock limit of %s holds the RPC pools of %s", cli.Bytes(limit), cli.Bytes(pools))
	}
}

func (e *exam) checkSharedMemory() {
	const dir = "/dev/shm"
	finding := Finding{
		ID: "shm-small", Level: Warning,
		Why: "Package shmipc keeps its segments there, and shm:// its sockets. RDMA doesn't need it.",
	}
	var fs unix.Statfs_t
	err := unix.Statfs(dir, &fs)
	if err == nil {
		err = unix.Access(dir, unix.W_OK)
	}
	free := int64(fs.Bavail) * fs.Bsize
	switch {
	case err != nil:
		finding.Seen = fmt.Sprintf("%s can't be written: %v", dir, err)
		finding.Fix = "sudo mkdir -p " + dir + " && sudo mount -t tmpfs -o mode=1777 shm " + dir
	case fs.Blocks == 0: // a tmpfs without a size
		e.pass("shm", "%s has no size limit", dir)
		return
	case free < e.SharedMemory:
		mib := (int64(fs.Blocks)*fs.Bsize+e.SharedMemory)>>20 + 1
		finding.Seen = fmt.Sprintf("%s has %s free, and a segment takes %s", dir, cli.Bytes(free), cli.Bytes(e.SharedMemory))
		finding.Fix = fmt.Sprintf("sudo mount -o remount,size=%[1]dm %[2]s   # or docker run --shm-size %[1]dm", mib, dir)
	default:
		e.pass("shm", "%s has %s free", dir, cli.Bytes(free))
		return
	}
	e.add(finding)
}

func (e *exam) checkSystemV() {
	// Beside its blocks, a ring has a segment of state, and a header ring of
	// eight small blocks with its own.
	const extraSegments, extraPages = 10, 16
	page := uint64(os.Getpagesize())
	block, blocks := uint64(e.RingBlock), uint64(e.RingBlocks)
	ring := fmt.Sprintf("a ring of %d blocks of %s", blocks, cli.Bytes(block))
	before := len(e.findings)
	for _, limit := range []struct {
		name  string
		field int
		need  uint64
	}{
		{"shmmax", 0, block},
		{"shmall", 0, (block+page-1)/page*blocks + extraPages},
		{"shmmni", 0, blocks + extraSegments},
		{"sem", 0, 5}, // semaphores in a set
		{"sem", 3, 4}, // sets
	} {
		text, _ := os.ReadFile("/proc/sys/kernel/" + limit.name)
		fields := strings.Fields(string(text))
		if len(fields) <= limit.field {
			return // Without /proc there is no telling.
		}
		if have, err := strconv.ParseUint(fields[limit.field], 10, 64); err == nil && have < limit.need {
			seen := strings.Join(fields, " ")
			fields[limit.field] = strconv.FormatUint(limit.need, 10)
			want := strings.Join(fields, " ")
			e.add(Finding{
				ID: "sysv-small", Level: Warning,
				Seen: fmt.Sprintf("kernel.%s is %s, and %s needs %s", limit.name, seen, ring, want),
				Why:  "PSRDADA rings are System V segments and semaphores. RDMA doesn't need them.",
				Fix:  fmt.Sprintf("sudo sysctl -w kernel.%s='%s'", limit.name, want),
			})
		}
	}
	if len(e.findings) == before {
		e.pass("sysv", "the System V limits allow %s", ring)
	}
}
