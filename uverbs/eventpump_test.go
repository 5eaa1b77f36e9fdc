package uverbs

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/testkit/check"
)

func TestFatalEventComesOnceThoughTheNodeGoesFirst(t *testing.T) {
	for name, test := range map[string]struct {
		hasFatalEvent, kernelSentIt bool
		want                        int
	}{
		"a card, in time": {true, true, 1},
		"a card, late":    {true, false, 1},
		"Soft-RoCE":       {false, false, 0},
	} {
		t.Run(name, func(t *testing.T) {
			var pipe [2]int
			check.OK(t, unix.Pipe2(pipe[:], unix.O_CLOEXEC|unix.O_NONBLOCK))
			defer unix.Close(pipe[1])
			if test.kernelSentIt {
				check.Must(unix.Write(pipe[1], abi.Bytes(&abi.AsyncEventDesc{EventType: uint32(EventDeviceFatal)})))
			}
			removed := make(chan struct{})
			pump := check.Must(startEventPump(pipe[0], test.hasFatalEvent, func() { close(removed) }))
			pump.finish()
			<-removed
			check.OK(t, pump.stop(errDeviceFatal))
			got := 0
			for event := range pump.queue {
				if event.Type == EventDeviceFatal {
					got++
				}
			}
			if got != test.want {
				t.Errorf("got %d fatal events, want %d", got, test.want)
			}
		})
	}
}
