package uverbs_test

// These tests need the emulated card, which the real mlx5_ib drives.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func emulatedCard(t *testing.T) testenv.Device {
	t.Helper()
	card, _ := testenv.Devices()
	if !card.IsEmulatedCard() {
		t.Skip("set GOVERBS_CARD=mlx5")
	}
	return card
}

func TestCardRemovalEndsInErrors(t *testing.T) {
	card := emulatedCard(t)
	testenv.CheckLeaks(t)
	e := newEnd(t, card)
	furnish(t, e)
	copy(e.mr.Bytes(), "still mapped")
	raceUses(t, e, uverbs.ErrDeviceRemoved, func() { check.OK(t, <-card.Remove(t)) })
	if got := string(e.mr.Bytes()[:12]); got != "still mapped" {
		t.Errorf("the region holds %q", got)
	}
	check.OK(t, e.context.Close())
}

func TestFatalErrorWakesEveryWaiter(t *testing.T) {
	card := emulatedCard(t)
	testenv.CheckLeaks(t)
	a, b := newPair(t, uverbs.QPConfig{})
	channel := check.Must(a.context.CreateChannel())
	woken, created := make(chan error, 2), make(chan error, 1)
	go func() { _, err := channel.Next(context.Background()); woken <- err }()
	go func() { _, err := a.cq.Wait(context.Background(), make([]work.Completion, 1)); woken <- err }()

	repair := card.Fail(t)
	a.send(1, "never completes")
	go func() { _, err := a.pd.CreateQP(uverbs.QPConfig{SendCQ: a.cq}); created <- err }() // hangs in the kernel
	a.nextEvent(uverbs.EventDeviceFatal)
	for range cap(woken) {
		check.Is(t, <-woken, uverbs.ErrDeviceRemoved, "fatal error")
	}
	if err := <-created; err != nil { // 5.10 reports success for a command that it gave up on
		check.Is(t, err, uverbs.ErrDeviceRemoved)
	}
	_, err := a.context.NextEvent(t.Context())
	check.Is(t, err, uverbs.ErrDeviceRemoved)
	_, err = a.qp.PostSend([]work.Send{{}})
	check.Is(t, err, uverbs.ErrDeviceRemoved)
	check.OK(t, a.context.Close())

	repair()
	a = newEnd(t, card)
	check.OK(t, connect(a.makeQP(uverbs.QPConfig{}), b.makeQP(uverbs.QPConfig{})))
	check.OK(t, deliver(a, b, "back again"))
}

var loopInPod = testenv.NewRole("loop-in-pod", func(args []string) error {
	selector := uverbs.Selector{Device: args[0]}
	a, b := openEnd(selector).makeQP(uverbs.QPConfig{}), openEnd(selector).makeQP(uverbs.QPConfig{})
	fmt.Fprint(os.Stdout, a.address.GID)
	return errors.Join(connect(a, b), deliver(a, b, "in a pod"))
})

func TestPodUsesItsOwnAddress(t *testing.T) {
	card := emulatedCard(t)
	pod := card.NewPod(t)
	if got := testenv.Run(t, testenv.Command{Role: loopInPod, Args: []string{card.Name}, Namespace: pod}).Stdout; got != pod.IPv4.String() {
		t.Errorf("it used %s, and has %s", got, pod.IPv4)
	}
}
