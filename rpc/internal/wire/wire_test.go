package wire

import (
	"bytes"
	"reflect"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// TestCreditsNeverOverrunOrDeadlock lets two ends send and receive in any order.
func TestCreditsNeverOverrunOrDeadlock(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var ends [2]Credits
		var receives, toSend, consumed [2]int
		var inFlight [2][]int // towards each end: the credits that each Send returns
		for i := range ends {
			receives[i] = rapid.IntRange(MinReceives, 12).Draw(t, "receives")
			toSend[i] = rapid.IntRange(0, 60).Draw(t, "sends")
			ends[i] = NewCredits(receives[i])
		}
		ends[0].Grant(receives[1])
		ends[1].Grant(receives[0])
		for step := 0; ; step++ {
			var moves []func()
			for i := range ends {
				end := &ends[i]
				if end.CanSend() && (toSend[i] > 0 || end.Due()) {
					moves = append(moves, func() {
						toSend[i] = max(toSend[i]-1, 0)
						inFlight[1-i] = append(inFlight[1-i], end.Send())
					})
				}
				if posted := receives[i] - consumed[i]; len(inFlight[i]) > posted {
					t.Fatalf("%d Sends are on their way to %d receives", len(inFlight[i]), posted)
				}
				if consumed[i] > 0 {
					moves = append(moves, func() {
						end.Repost()
						consumed[i] = 0
					})
				}
				if len(inFlight[i]) > 0 {
					moves = append(moves, func() {
						if err := end.Receive(inFlight[i][0]); err != nil {
							t.Fatal(err)
						}
						inFlight[i] = inFlight[i][1:]
						consumed[i]++
					})
				}
			}
			if len(moves) == 0 || step > 10_000 {
				if toSend != [2]int{} || len(moves) > 0 {
					t.Fatalf("after %d steps, %v are still to send", step, toSend)
				}
				return
			}
			moves[rapid.IntRange(0, len(moves)-1).Draw(t, "move")]()
		}
	})
}

func TestCreditsRefuseALyingPeer(t *testing.T) {
	c := NewCredits(4)
	c.Grant(4)
	if c.Receive(1) == nil {
		t.Error("a credit that was never spent came back")
	}
	c = NewCredits(4)
	for i := 1; i <= 5; i++ {
		if err := c.Receive(0); (err != nil) != (i == 5) {
			t.Errorf("Send %d, with four credits, gave %v", i, err)
		}
	}
}

// TestWindowBoundsItemsAndNeverSticks has a reader that reads only when it must.
func TestWindowBoundsItemsAndNeverSticks(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.IntRange(MinStreamWindow, 3*MinStreamWindow).Draw(t, "window")
		sender, reader := NewSendWindow(size), NewReceiveWindow(size)
		var unread []int
		for _, item := range rapid.SliceOf(rapid.IntRange(0, size)).Draw(t, "items") {
			taken := sender.Take(item)
			for ; !taken && !sender.MustAsk(item); taken = sender.Take(item) {
				if len(unread) == 0 {
					t.Fatalf("an item of %d waits, though all is read", item)
				}
				if err := sender.Grow(reader.Read(unread[0])); err != nil {
					t.Fatal(err)
				}
				unread = unread[1:]
			}
			if taken {
				unread = append(unread, item)
				if err := reader.Arrive(item); err != nil {
					t.Fatal(err)
				}
			}
		}
	})
}

// decodeAll writes b's frames out again, with neighbouring Data joined.
func decodeAll(b []byte, step int) (frames []string, err error) {
	d := Decoder{PacketSize: 256}
	continues := false
	for ; len(b) > 0; b = b[min(step, len(b)):] {
		for rest := b[:min(step, len(b))]; len(rest) > 0; {
			var f *Frame
			if f, rest, err = d.Next(rest); err != nil {
				return frames, err
			}
			if f == nil {
				continue
			}
			if !continues {
				frames = append(frames, string(f.header.append(nil)))
			}
			frames[len(frames)-1] += string(f.Body)
			continues = d.missing > 0
		}
	}
	return frames, nil
}

func FuzzDecoder(f *testing.F) {
	request := Message{Kind: KindRequest, MethodSize: 4, HeadSize: 4, Size: 2}
	b := request.Append(nil, []byte("echo"), []byte("hi"))
	b = append(Piece{Kind: KindData, Size: 300}.Append(b), strings.Repeat("d", 300)...)
	b = Signal{Kind: KindPing}.Append(Chunk{Kind: KindOffer, Summed: true, Sum: 7}.Append(b))
	for _, step := range []uint8{0, 6, 23, 29} {
		f.Add(b, step)
	}
	f.Fuzz(func(t *testing.T, b []byte, step uint8) {
		whole, wholeErr := decodeAll(b, len(b)+1)
		split, splitErr := decodeAll(b, int(step)+1)
		if !reflect.DeepEqual(whole, split) || (wholeErr == nil) != (splitErr == nil) || !bytes.HasPrefix(b, []byte(strings.Join(whole, ""))) {
			t.Errorf("whole: %q, %v\nsplit: %q, %v", whole, wholeErr, split, splitErr)
		}
	})
}

func FuzzHello(f *testing.F) {
	f.Add(Hello{PacketSize: 1024, Receives: 4, ReceiveSize: 64, Calls: 1, Streams: 1, MaxMessage: 1, StreamWindow: 4096, WantsSums: true}.Append(nil))
	f.Add(Refusal("full"))
	f.Fuzz(func(t *testing.T, b []byte) {
		h, err := ParseHello(b)
		if err != nil {
			return
		}
		if again, err := ParseHello(h.Append(nil)); err != nil || again != h || GreetingSize(b) != helloSize {
			t.Errorf("%+v came back as %+v, %v", h, again, err)
		}
	})
}

func FuzzMetadata(f *testing.F) {
	f.Add([]byte("\x01\x00k\x02\x00v1\x01\x00k\x00\x00"))
	f.Fuzz(func(t *testing.T, b []byte) {
		md, err := ParseMetadata(b)
		if err != nil {
			return
		}
		if again, err := ParseMetadata(AppendMetadata(nil, md)); err != nil || MetadataSize(md) != len(b) || !reflect.DeepEqual(md, again) {
			t.Errorf("%q came back as %q, %v", md, again, err)
		}
	})
}

// TestChecksum follows docs/wire/rpc-protocol.md step by step.
func TestChecksum(t *testing.T) {
	data := []byte(strings.Repeat("0123456789abcdefg", 5))
	for n := range data {
		want := uint64(n)
		for at := 0; at < n; {
			word, size := uint64(data[at]), 1
			if at < n/32*32 {
				word, size = le.Uint64(data[at:]), 8
			}
			want ^= word
			want = (want<<29 | want>>35) * 0x9e3779b97f4a7c15
			at += size
		}
		if got := Checksum(data[:n]); got != want {
			t.Errorf("%d bytes give %#x, want %#x", n, got, want)
		}
	}
}
