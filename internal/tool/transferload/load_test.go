package transferload

import (
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/transfer"
)

func TestPatternShowsWrongAndLostBytes(t *testing.T) {
	mine := newStamp(7, 2)
	for _, test := range []struct {
		name    string
		has     stamp
		offset  int
		written stamp
		want    bool
	}{
		{"my write", mine, 64, mine, true},
		{"another run's write over mine", newStamp(8, 9), 64, mine, true},
		{"a read of anyone's write", mine, 64, 0, true},
		{"a write that was lost", 0, 64, mine, false},
		{"my earlier write", newStamp(7, 1), 64, mine, false},
		{"the wrong place", mine, 72, mine, false},
	} {
		block := make([]byte, 21)
		test.has.fill(block, test.offset)
		if got := intact(block, 64, test.written); got != test.want {
			t.Errorf("%s: intact is %v", test.name, got)
		}
		block[20]++
		if intact(block, 64, test.written) {
			t.Errorf("%s: a wrong last byte went unnoticed", test.name)
		}
	}
}

func TestVerifyCountsCorruptBlocks(t *testing.T) {
	engine := check.Must(transfer.Open(transfer.Config{TCP: true, Listen: "127.0.0.1:0"}))
	defer engine.Close()
	remote := check.Must(engine.Connect(t.Context(), check.Must(Export(engine, 10_000)).String()))
	run := func(op transfer.Op, block int) *Result {
		return check.Must(Run(t.Context(), engine, remote, Load{Op: op, Block: block, Batch: 30, Duration: 20 * time.Millisecond, Verify: true}))
	}
	for _, block := range []int{1, 999, 10_000} {
		for _, op := range []transfer.Op{transfer.Write, transfer.Read} {
			if r := run(op, block); r.Corrupt > 0 || r.Errors > 0 || r.Batches == 0 || r.Bytes != r.Batches*30*uint64(block) {
				t.Errorf("%v of %d: %d batches, %d bytes, %d corrupt, %v", op, block, r.Batches, r.Bytes, r.Corrupt, r.FirstError)
			}
		}
	}
	zeros := check.Must(engine.Alloc(8, transfer.Local))
	check.OK(t, remote.Write(t.Context(), transfer.Item{Local: zeros, RemoteOffset: 5000, Length: 8}))
	if r := run(transfer.Read, 10_000); r.Corrupt != 30*r.Batches {
		t.Errorf("%d blocks of %d batches were found corrupt", r.Corrupt, r.Batches)
	}
}
