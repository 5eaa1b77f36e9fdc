package ringbuf

import (
	"fmt"
	"strconv"
	"strings"
)

// A Key names a ring on this host. Its header ring has the next key.
type Key uint32

// DefaultKey is the key that PSRDADA's tools use when given none.
const DefaultKey Key = 0xdada

// keyStep separates the keys of the objects that make up one ring.
const keyStep = 0x10000

// ParseKey reads a key in hexadecimal, with or without 0x, as dada_db does.
func ParseKey(s string) (Key, error) {
	k, err := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(s), "0x"), 16, 32)
	if err != nil || k == 0 {
		return 0, fmt.Errorf("ring key %q is not a hexadecimal number from 1 to ffffffff, such as dada", s)
	}
	return Key(k), nil
}

// String gives the key as PSRDADA's tools take it.
func (k Key) String() string { return strconv.FormatUint(uint64(k), 16) }

// MarshalText implements encoding.TextMarshaler.
func (k Key) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (k *Key) UnmarshalText(text []byte) (err error) {
	*k, err = ParseKey(string(text))
	return err
}

// Segments and semaphores have separate keys, so the gap table shares the locks'.
func (k Key) gaps() Key { return k.locks() }

func (k Key) locks() Key       { return k + keyStep }
func (k Key) reader(r int) Key { return k + Key(2+r)*keyStep }
func (k Key) block(i int) Key  { return k + Key(2+MaxReaders+i)*keyStep }

// ipc gives the key as the kernel's signed key_t.
func (k Key) ipc() int { return int(int32(k)) }
