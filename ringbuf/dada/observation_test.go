package dada_test

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

func TestHeaderBeforeTheEndOfTheDataIsRefused(t *testing.T) {
	ctx, ring := ringtest.Context(t), ringtest.New(t, small)
	observe(t, ring, "SOURCE first", make([]byte, 1500))
	observe(t, ring, "SOURCE second", make([]byte, 1))
	r, err := dada.LockReader(ctx, ring)
	check.OK(t, err)
	ringtest.CloseLater(t, r)
	for _, want := range []string{"first", "second"} {
		h, err := r.ReadHeader(ctx)
		check.OK(t, err)
		if got, _ := h.Get("SOURCE"); got != want {
			t.Errorf("got the header of %s, want %s", got, want)
		}
		if _, err := r.ReadHeader(ctx); err == nil || !strings.Contains(err.Error(), "to its end first") {
			t.Errorf("got %v", err)
		}
		_, err = io.Copy(io.Discard, r.Data().Stream(ctx))
		check.OK(t, err)
	}
}

func TestSecondHeaderForOneTransferIsRefused(t *testing.T) {
	w := lockWriter(t, ringtest.New(t, small))
	stream := begin(t, w, start, nil)
	if err := w.WriteHeader(t.Context(), new(dada.Header)); err == nil {
		t.Error("it was published")
	}
	check.OK(t, stream.Close())
	check.OK(t, w.WriteHeader(t.Context(), new(dada.Header)))
}

func TestDataNeverGoesUnderAnotherObservationsHeader(t *testing.T) {
	for taken, pick := range map[string]func(*ringbuf.Ring) *ringbuf.Ring{
		"data":    func(ring *ringbuf.Ring) *ringbuf.Ring { return ring },
		"headers": (*ringbuf.Ring).Headers,
	} {
		t.Run("a reader took only "+taken, func(t *testing.T) {
			ctx, ring := ringtest.Context(t), ringtest.New(t, small)
			for range 3 {
				observe(t, ring, start, []byte("data"))
			}
			r, err := pick(ring).LockReader(ctx)
			check.OK(t, err)
			for range 2 {
				r.NextTransfer()
				_, err := r.Next(ctx)
				check.OK(t, errors.Join(err, r.Release()))
			}
			check.OK(t, r.Close())
			if _, err := dada.LockReader(ctx, ring); !errors.Is(err, ringbuf.ErrDamaged) {
				t.Errorf("got %v", err)
			}
		})
	}
	t.Run("a writer left data without a header", func(t *testing.T) {
		ctx, ring := ringtest.Context(t), ringtest.New(t, small)
		w, err := ring.LockWriter(ctx)
		check.OK(t, err)
		_, err = w.Next(ctx)
		check.OK(t, errors.Join(err, w.Close(), lockWriter(t, ring).Close())) // nothing is published yet

		w, err = ring.LockWriter(ctx)
		check.OK(t, err)
		_, err = w.Next(ctx)
		check.OK(t, errors.Join(err, w.Commit(), w.Close()))
		if _, err := dada.LockWriter(ctx, ring); !errors.Is(err, ringbuf.ErrDamaged) {
			t.Errorf("got %v", err)
		}
	})
}
