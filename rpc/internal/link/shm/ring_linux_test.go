package shm

import (
	"bytes"
	"testing"

	"pgregory.net/rapid"
)

func newRing() (memory []byte, writer, reader ring) {
	memory = make([]byte, flagsSize+2*minRingSize)
	writer, _ = ringsOf(memory)
	return memory, writer, writer
}

func TestRingKeepsEveryByteInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		_, writer, reader := newRing()
		var unread []byte
		t.Repeat(map[string]func(*rapid.T){
			"write": func(t *rapid.T) {
				data := bytes.Repeat(rapid.SliceOfN(rapid.Byte(), 1, 9).Draw(t, "bytes"), rapid.IntRange(1, 200).Draw(t, "times"))
				cut := rapid.IntRange(0, len(data)).Draw(t, "cut")
				n := writer.write(data[:cut], data[cut:])
				if n == 0 && len(unread) == 0 {
					t.Fatal("an empty ring has no room")
				}
				unread = append(unread, data[:n]...)
			},
			"read": func(t *rapid.T) {
				record, err := reader.next()
				if err != nil || !bytes.HasPrefix(unread, record) || (record == nil) != (len(unread) == 0) {
					t.Fatalf("got %d bytes and %v, with %d unread", len(record), err, len(unread))
				}
				unread = unread[len(record):]
				reader.done()
			},
		})
	})
}

// FuzzRing has a peer that writes anything anywhere.
func FuzzRing(f *testing.F) {
	f.Add([]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f}, uint16(0))
	f.Add([]byte{0xf9, 0x0f}, uint16(flagsSize))
	f.Fuzz(func(t *testing.T, scribble []byte, at uint16) {
		memory, writer, reader := newRing()
		other := memory[flagsSize+minRingSize:]
		for range 20 {
			writer.write(make([]byte, 700), nil)
			copy(memory[int(at)%(flagsSize+minRingSize):flagsSize+minRingSize], scribble)
			if record, err := reader.next(); err == nil && len(record) > minRingSize {
				t.Fatalf("a record of %d bytes", len(record))
			}
		}
		if !bytes.Equal(other, make([]byte, len(other))) {
			t.Error("the writer left its ring")
		}
	})
}
