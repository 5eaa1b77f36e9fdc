package work_test

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/uverbs/work"
)

// A peer has told of 4096 bytes of its memory. Slices of them keep the key, and
// one that reaches outside can't be posted.
func ExampleRemote_Slice() {
	buffer := work.Remote{Addr: 0x10000, Length: 4096, Key: 7}
	fmt.Printf("%#x\n", buffer.Slice(0x100, 0x20))
	fmt.Println(buffer.Slice(4000, 100).Valid())
	// Output:
	// {0x10100 0x20 0x7}
	// false
}

func ExampleCompletion_Err() {
	polled := work.Completion{ID: 42, Op: work.OpSend, QPN: 17, Status: work.RNRRetryExceeded}
	err := polled.Err()
	fmt.Println(errors.Is(err, work.RNRRetryExceeded))
	fmt.Println(err)
	// Output:
	// true
	// send 42 on QP 17: receiver-not-ready retries exceeded: the peer has no receive posted
}
