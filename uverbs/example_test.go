package uverbs_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A queue pair that is connected to itself adds to a counter in its own memory.
func Example() {
	address := must(uverbs.Choose(uverbs.Selector{}))
	device := must(uverbs.Open(address.Device))
	defer func() { _ = device.Close() }()
	pd := must(device.AllocPD())
	mr := must(pd.Alloc(16, uverbs.LocalWrite|uverbs.RemoteAtomic))
	cq := must(device.CreateCQ(uverbs.CQConfig{}))
	qp := must(pd.CreateQP(uverbs.QPConfig{SendCQ: cq}))
	self := qp.Endpoint(address)
	if err := qp.Connect(self, self, uverbs.ConnectConfig{}); err != nil {
		log.Panic(err)
	}

	add := work.Send{Op: work.OpFetchAdd, Operand: 21, Remote: mr.Remote(0, 8), Local: []work.Local{mr.Local(8, 8)}}
	last := add
	last.Flags = work.Signaled // its completion stands for both
	must(qp.PostSend([]work.Send{add, last}))

	var done [1]work.Completion
	must(cq.Wait(context.Background(), done[:]))
	fmt.Println(done[0].Op, done[0].Err(), mr.Bytes()[0])
	// Output: fetch and add <nil> 42
}

func TestExampleProgram(t *testing.T) {
	if got := testenv.Run(t, testenv.Command{Path: testenv.Build(t, "../examples/uverbs")}).Stdout; got != "hello over RDMA\n" {
		t.Errorf("it printed %q", got)
	}
}

func TestTutorial(t *testing.T) {
	const folder = "../examples/uverbs/tutorial"
	_, device := testenv.Devices()
	program, address := testenv.Build(t, folder), device.IPv4.String()+":18700"
	owner := testenv.Start(t, testenv.Command{Path: program, Args: []string{"own", address}})
	owner.WaitFor("listening on")
	visited := testenv.Run(t, testenv.Command{Path: program, Args: []string{"visit", address}}).Stdout
	if owned := owner.Wait(); owned.Status != 0 || !strings.Contains(owned.Stdout, `wrote "thank you"`) || !strings.Contains(visited, `says "welcome"`) {
		t.Errorf("the owner gave %+v, and the visitor %q", owned, visited)
	}

	words := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	source := words(string(must(os.ReadFile(folder + "/main.go"))))
	blocks := strings.Split(string(must(os.ReadFile("../docs/tutorials/uverbs-tutorial.md"))), "```go")[1:]
	for _, block := range blocks {
		if code, _, _ := strings.Cut(block, "```"); !strings.Contains(source, words(code)) {
			t.Errorf("the program lacks this code of the tutorial:%s", code)
		}
	}
	if len(blocks) == 0 {
		t.Error("the tutorial has no code")
	}
}

// must stands for a program's own handling of errors.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
