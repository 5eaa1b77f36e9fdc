//go:build linux

package shmipc

import (
	"cmp"
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"time"
)

// MaxPayload is the most bytes of input, and of output, in one call. Both
// together must also fit the segment's data blocks.
const MaxPayload = 1 << 30

const (
	defaultDir      = "/dev/shm"
	filePrefix      = "goverbs-bind."
	defaultTimeout  = 30 * time.Second
	defaultHandlers = 256

	// defaultSpin outlasts the wake-up of a caller, which takes two threads and
	// is slow in a virtual machine. With less, both ends fall asleep in turn.
	defaultSpin = 250 * time.Microsecond
)

// Config holds the settings of [Open]. The zero value means the defaults.
type Config struct {
	// Dir holds the segment's file: /dev/shm by default. Use a tmpfs.
	Dir string
	// Mode gives a new segment's permissions, whatever the umask: 0600 by default.
	// Only with one that admits others does a server join another user's segment.
	Mode fs.FileMode
	// MustExist refuses to create the segment. It suits clients of a server
	// that chooses the Geometry.
	MustExist bool
	// Geometry sizes a new segment. A live one keeps its own, and Open fails
	// if that gives less than a field set here.
	Geometry Geometry

	// Timeout bounds a call whose context has no deadline: 30 s by default,
	// and no bound if negative.
	Timeout time.Duration
	// Spin is how long a wait polls before it sleeps: 250 µs by default, and
	// not at all if negative. Waits stop spinning by themselves where it
	// doesn't pay.
	Spin time.Duration
	// MaxHandlers bounds the handlers that run at once: 256 by default.
	MaxHandlers int
}

// Geometry is the size of a segment's parts. Zero fields take their defaults.
type Geometry struct {
	// Align is the alignment of every region, input and output: 32, 64
	// (the default) or 128 bytes.
	Align int `json:"align"`
	// Members bounds the processes that have the segment open: 128, up to 1024.
	Members int `json:"members"`
	// Services bounds the registered ids: 256, up to 4096.
	Services int `json:"services"`
	// Slots bounds the batches under way: 256, up to 4096.
	Slots int `json:"slots"`
	// MaxBatch bounds the calls in a batch: 32, up to 256 and up to Nodes.
	MaxBatch int `json:"max_batch"`
	// Nodes bounds the calls under way: 512, up to 4096.
	Nodes int `json:"nodes"`
	// Blocks is the number of data blocks: 4096, up to 4,194,304. The inputs
	// and outputs of a batch must fit in them together.
	Blocks int `json:"blocks"`
	// BlockSize is a power of two from 128 bytes to 1 MiB: 4096 by default.
	BlockSize int `json:"block_size"`
}

type dimension struct {
	name                 string
	value                *int
	least, initial, most int
	powerOfTwo           bool
}

// dimensions lists the fields in the order in which the superblock stores them.
func (g *Geometry) dimensions() [dimensionCount]dimension {
	return [...]dimension{
		{"Align", &g.Align, 32, 64, 128, true},
		{"Members", &g.Members, 1, 128, 1 << memberIndexBits, false},
		{"Services", &g.Services, 1, 256, 4096, false},
		{"Slots", &g.Slots, 1, 256, 4096, false},
		{"Nodes", &g.Nodes, 1, 512, 4096, false},
		{"MaxBatch", &g.MaxBatch, 1, min(32, cmp.Or(g.Nodes, 32)), min(256, cmp.Or(g.Nodes, 256)), false},
		{"Blocks", &g.Blocks, 1, 4096, 1 << 22, false},
		{"BlockSize", &g.BlockSize, 128, 4096, 1 << 20, true},
	}
}

func (g Geometry) withDefaults() Geometry {
	for _, d := range g.dimensions() {
		*d.value = cmp.Or(*d.value, d.initial)
	}
	return g
}

func (g Geometry) validate() error {
	for _, d := range g.dimensions() {
		v := *d.value
		if v < d.least || v > d.most {
			return fmt.Errorf("its Geometry.%s is %d, and must be from %d to %d", d.name, v, d.least, d.most)
		}
		if d.powerOfTwo && v&(v-1) != 0 {
			return fmt.Errorf("its Geometry.%s is %d, and must be a power of two", d.name, v)
		}
	}
	return nil
}

// covers checks a live segment's geometry against the fields that a caller set.
func (g Geometry) covers(asked Geometry) error {
	have := g.dimensions()
	for i, d := range asked.dimensions() {
		if *have[i].value < *d.value {
			return fmt.Errorf("it is in use with Geometry.%s %d, less than the %d asked for; "+
				"give all its processes the same Geometry, or use another name", d.name, *have[i].value, *d.value)
		}
	}
	return nil
}

func (c Config) validate() error {
	if c.Mode&^fs.ModePerm != 0 || c.Mode != 0 && c.Mode&0o600 != 0o600 {
		return fmt.Errorf("bad settings: Config.Mode is %#o, and must be permission bits that include 0600", uint32(c.Mode))
	}
	if c.MaxHandlers < 0 {
		return fmt.Errorf("bad settings: Config.MaxHandlers is %d, and may not be negative", c.MaxHandlers)
	}
	if err := c.Geometry.withDefaults().validate(); err != nil {
		return fmt.Errorf("bad settings: %w", err)
	}
	return nil
}

var validName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}$`)

func segmentPath(dir, name string) (string, error) {
	if !validName.MatchString(name) {
		return "", fmt.Errorf("a name is 1 to 200 ASCII letters, digits, '_', '.' and '-', and starts with neither of the last two: %w", fs.ErrInvalid)
	}
	return filepath.Abs(filepath.Join(cmp.Or(dir, defaultDir), filePrefix+name))
}
