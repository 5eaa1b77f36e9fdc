package rdmatest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/transfer"
	"github.com/goverbs/goverbs/transfer/internal/suite"
	"github.com/goverbs/goverbs/uverbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func namesOf(devices ...testenv.Device) (names []string) {
	for _, device := range devices {
		names = append(names, device.Name)
	}
	return names
}

// acrossTheWire puts the holder on the first device, and the owner on the second.
func acrossTheWire(t *testing.T) suite.Ends {
	testenv.CheckLeaks(t)
	a, b := testenv.Devices()
	return suite.Ends{
		Owner:  transfer.Config{Devices: namesOf(b), Listen: "127.0.0.1:0"},
		Holder: transfer.Config{Devices: namesOf(a)},
	}
}

func skipIfShort(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes seconds")
	}
}

func TestSuite(t *testing.T) { suite.Run(t, acrossTheWire) }

func TestHugePagesPastFourGiB(t *testing.T) {
	skipIfShort(t)
	const pool, pages = "/proc/sys/vm/nr_hugepages", 8
	if os.Getenv("GOVERBS_DEVICE") != "" {
		t.Skip("it would change this host's pool of huge pages")
	}
	check.OK(t, os.WriteFile(pool, []byte(strconv.Itoa(pages)), 0))
	t.Cleanup(func() { check.OK(t, os.WriteFile(pool, []byte("0"), 0)) })
	suite.PastFourGiB(t, acrossTheWire(t), unix.MFD_HUGETLB)
}

func TestFileThatIsNoDMABufIsRefused(t *testing.T) {
	engine := suite.Open(t, acrossTheWire(t).Holder)
	file := check.Must(os.Open(os.DevNull))
	defer file.Close()
	_, err := engine.RegisterDMABuf(int(file.Fd()), 0, 4096, transfer.Local)
	check.Says(t, err, "dma-buf")
}

func TestExample(t *testing.T) {
	skipIfShort(t)
	program := testenv.Build(t, "github.com/goverbs/goverbs/examples/kvcache")
	prefill := testenv.Start(t, testenv.Command{Path: program, NonRoot: true})
	ticket := "goverbs1_" + prefill.WaitFor("goverbs1_")
	got := testenv.Run(t, testenv.Command{Path: program, Args: []string{ticket}, NonRoot: true}).Stdout
	if want := "keys and values of page 42\nkeys and values of page 07\nkeys and values of page 19\n"; got != want {
		t.Errorf("the second process printed %q", got)
	}
	if result := prefill.Wait(); result.Status != 0 || !strings.HasSuffix(result.Stdout, "request 1 has its pages\n") {
		t.Errorf("the first process ended with %+v", result)
	}
}

// This role has 2 MiB of locked memory.
var memlockRole = testenv.NewRole("memlock", func([]string) error {
	a, _ := testenv.Devices()
	engine := check.Must(transfer.Open(transfer.Config{Devices: namesOf(a), Listen: "127.0.0.1:0"}))
	defer engine.Close()
	var short *uverbs.MemlockError
	if _, err := engine.Alloc(3<<20, transfer.Local); !errors.As(err, &short) {
		return fmt.Errorf("too large a region gave: %w", err)
	}
	region := check.Must(engine.Alloc(1<<20, suite.ReadWrite))
	first := check.Must(engine.Export(suite.ReadWrite, region.All()))
	if _, err := engine.Export(suite.ReadWrite, region.All()); !errors.As(err, &short) {
		return fmt.Errorf("one ticket too many gave: %w", err)
	}
	if err := first.Revoke(); err != nil {
		return err
	}
	_, err := engine.Connect(context.Background(), check.Must(engine.Export(suite.ReadWrite, region.All())).String())
	return err
})

// This role has 2 MiB too, which holds its region once but not twice.
var twoPortsRole = testenv.NewRole("two ports", func([]string) error {
	engine := check.Must(transfer.Open(transfer.Config{Devices: namesOf(testenv.Devices())}))
	defer engine.Close()
	_, err := engine.Alloc(1<<20, transfer.Local)
	fmt.Println(err)
	return nil
})

func TestMemlockErrorSaysThatEachPortCounts(t *testing.T) {
	got := testenv.Run(t, testenv.Command{Role: twoPortsRole, NonRoot: true, Memlock: 2 << 20}).Stdout
	if !strings.Contains(got, "ulimit -l") || !strings.Contains(got, "each of the 2 ports") {
		t.Errorf("the error is %q", got)
	}
}

func TestLockedMemoryIsCountedAndGivenBack(t *testing.T) {
	testenv.Run(t, testenv.Command{Role: memlockRole, NonRoot: true, Memlock: 2 << 20})
}
