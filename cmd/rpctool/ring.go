package main

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/ringbuf"
)

func newRingCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "ring",
		Short: "Make, fill, watch and empty PSRDADA rings",
		Long: `Make, fill, watch and empty PSRDADA rings. PSRDADA's own programs can take the
place of any of these commands, on the same ring.`,
		Example: `  rpctool ring create -k dada -b 413184 -n 8
  rpctool ring todisk -k dada -D /data &
  rpctool ring capture 0.0.0.0:7480 -k dada --header obs.hdr`,
		GroupID: groupData,
	}
	cmd.AddCommand(
		newRingCaptureCommand(),
		newRingCreateCommand(),
		newRingDestroyCommand(),
		newRingFromDiskCommand(),
		newRingHeaderCommand(),
		newRingSendCommand(),
		newRingStatusCommand(),
		newRingToDiskCommand(),
	)
	return cmd
}

// keyFlag gives cmd the flag that names a ring.
func keyFlag(cmd *cobra.Command) *ringbuf.Key {
	key := new(ringbuf.Key)
	cmd.Flags().TextVarP(key, "key", "k", ringbuf.DefaultKey, "the ring's `key`, in hexadecimal")
	return key
}

func ringMetricsFlag(cmd *cobra.Command) *string {
	return cmd.Flags().String("metrics", "", "serve Prometheus metrics at http://`ADDR`/metrics, such as 127.0.0.1:9471")
}

// withRing runs f with the ring attached.
func withRing(key ringbuf.Key, f func(*ringbuf.Ring) error) error {
	ring, err := ringbuf.Attach(key)
	if err != nil {
		return err
	}
	return errors.Join(f(ring), ring.Close())
}

// noteWaitForLock explains the silence while another process has the place
// that this one wants.
func noteWaitForLock(ring *ringbuf.Ring, asWriter bool) {
	status, err := ring.Status()
	vacant := func(r ringbuf.ReaderStatus) bool { return !r.Attached }
	switch {
	case err != nil: // taking the lock will say so
	case asWriter && status.Writer.Attached:
		fmt.Fprintf(os.Stderr, "waiting for process %d to stop writing to ring %v\n", status.Writer.PID, ring.Key())
	case !asWriter && !slices.ContainsFunc(status.Readers, vacant):
		fmt.Fprintf(os.Stderr, "waiting for one of the %d reader(s) of ring %v to leave\n", len(status.Readers), ring.Key())
	}
}
