//go:build linux

package testenv

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

var describeRole = NewRole("describe", func(args []string) error {
	var limit unix.Rlimit
	input, err := io.ReadAll(os.Stdin)
	_, inside := net.InterfaceByName("eth0")
	a, _ := Devices()
	err = errors.Join(err, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit))
	fmt.Printf("%d %d %t %s %q %s", os.Getuid(), limit.Max, inside == nil, a.IPv4, args, input)
	return err
})

var sleepRole = NewRole("sleep", func([]string) error {
	fmt.Fprintln(os.Stderr, "asleep in bed")
	time.Sleep(time.Hour)
	return nil
})

func TestRoleGetsItsSettings(t *testing.T) {
	got := Run(t, Command{
		Role: describeRole, Args: []string{"-x", "a b"}, Stdin: strings.NewReader("input"),
		NonRoot: true, Memlock: 65536, Namespace: NewNamespace(t),
	}).Stdout
	if want := `65534 65536 true 192.0.2.1 ["-x" "a b"] input`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if got := Run(t, Command{Path: "sh", Args: []string{"-c", "ulimit -l"}}).Stdout; got == "64\n" {
		t.Error("one child's limit reached the next")
	}
}

func TestSignals(t *testing.T) {
	CheckLeaks(t)
	p := Start(t, Command{Role: sleepRole})
	if rest := p.WaitFor("asleep in"); rest != "bed" {
		t.Errorf("the rest of the line is %q", rest)
	}
	p.Signal(syscall.SIGKILL)
	if status := p.Wait().Status; status != 137 {
		t.Errorf("status %d", status)
	}
}

func TestChildEndsWithItsTest(t *testing.T) {
	var p *Process
	t.Run("start", func(t *testing.T) {
		p = Start(t, Command{Path: "sh", Args: []string{"-c", "sleep 1000 & echo started; wait"}})
		p.WaitFor("started")
		p.Signal(syscall.SIGSTOP)
	})
	if !p.ended() {
		t.Error("the child outlives its test")
	}
}

func TestBuildOnTheHost(t *testing.T) {
	for language, path := range map[string]string{"Go": Build(t, "./testdata/hello"), "C": BuildC(t, "testdata/hello.c", "-libverbs")} {
		if got := Run(t, Command{Path: path, NonRoot: true}).Stdout; got != "hello from "+language+"\n" {
			t.Errorf("%s printed %q", path, got)
		}
	}
	if _, err := localHost.call(request{Build: []string{"cc", "-o", outputArg, "absent.c"}, Name: "x"}); err == nil || !strings.Contains(err.Error(), "No such file") {
		t.Errorf("a failed build gives %v", err)
	}
}
