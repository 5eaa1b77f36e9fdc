package hosttest

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

type outcome struct {
	status         int
	stdout, stderr string
}

func run(t *testing.T, command ...string) outcome {
	t.Helper()
	if testing.Short() || os.Getenv("GOVERBS_DEVICE") != "" {
		t.Skip("it boots guests")
	}
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return outcome{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

func TestGoTestPassesThrough(t *testing.T) {
	dir := t.TempDir()
	got := run(t, "go", "test", "./testdata/sample", "-run=Passes", "-bench=.", "-benchtime=7x", "-o", dir+"/", "-outputdir", dir,
		"-coverprofile=cover.out", "-cpuprofile=cpu.out")
	if got.status != 0 || !strings.Contains(got.stdout, "coverage: 100.0%") || !strings.Contains(got.stdout, " 7\t") {
		t.Errorf("got %+v", got)
	}
	for file, want := range map[string]string{"cover.out": "sample.go:3", "cpu.out": "\x1f\x8b"} {
		if data, err := os.ReadFile(filepath.Join(dir, file)); err != nil || !strings.Contains(string(data), want) {
			t.Errorf("%s holds %q, %v", file, data, err)
		}
	}
	if got := run(t, filepath.Join(dir, "sample.test"), "-test.run=Fails"); got.status != 1 || !strings.Contains(got.stdout, "as it should") {
		t.Errorf("a failing test gives %+v", got)
	}
	corpus := filepath.Join(dir, "corpus")
	got = run(t, filepath.Join(dir, "sample.test"), "-test.run=^$", "-test.fuzz=Double", "-test.fuzztime=20x", "-test.parallel=1", "-test.fuzzcachedir="+corpus)
	if _, err := os.Stat(corpus); err != nil || got.status != 0 || !strings.Contains(got.stderr, "execs: 20") {
		t.Errorf("fuzzing gives %+v, %v", got, err)
	}
}

func TestCommand(t *testing.T) {
	dir, readOnly := t.TempDir(), t.TempDir()
	testenv := filepath.Join(dir, "testenv")
	if got := run(t, "go", "build", "-o", testenv, "../../../cmd/testenv"); got.status != 0 {
		t.Fatal(got.stderr)
	}

	t.Run("streams, status and folders", func(t *testing.T) {
		const awkward = "it's \"$x\"\n`y`"
		t.Setenv("AWKWARD", awkward)
		got := run(t, testenv, "-w", dir, "sh", "-c",
			`printf %s "$AWKWARD$2"; head -c 1000000 /dev/zero >&2; echo $GOVERBS_ADDR_B >"$0/out"; touch "$1/out" 2>&-; exit 42`, dir, readOnly, awkward)
		if got.status != 42 || got.stdout != awkward+awkward || got.stderr != string(make([]byte, 1000000)) {
			t.Errorf("status %d, output %q, and %d bytes of errors: %.200q", got.status, got.stdout, len(got.stderr), got.stderr)
		}
		if data, err := os.ReadFile(filepath.Join(dir, "out")); string(data) != "192.0.2.2\n" {
			t.Errorf("the writable folder got %q, %v", data, err)
		}
		if _, err := os.Stat(filepath.Join(readOnly, "out")); err == nil {
			t.Error("the guest wrote to a folder that it should only read")
		}
	})

	t.Run("input, and streams opened by name", func(t *testing.T) {
		const script = "cksum </dev/stdin | tee /dev/stderr >/dev/stdout"
		got := run(t, "sh", "-c", `seq 100000 | "$0" sh -c "$1"; seq 100000 | cksum`, testenv, script)
		if sums := strings.Split(got.stdout, "\n"); len(sums) != 3 || sums[0] != sums[1] || got.stderr != sums[0]+"\n" {
			t.Errorf("got %+v", got)
		}
	})

	t.Run("hidden folder", func(t *testing.T) {
		if got := run(t, testenv, "-w", "/dev/shm", "true"); got.status != 1 || !strings.Contains(got.stderr, "can't see") {
			t.Errorf("got %+v", got)
		}
	})

	t.Run("panic", func(t *testing.T) {
		got := run(t, testenv, "sh", "-c", "echo c >/proc/sysrq-trigger")
		if got.status != 1 || !strings.Contains(got.stderr, "stopped before its program ended") || !strings.Contains(got.stderr, "Kernel panic") {
			t.Errorf("got %+v", got)
		}
	})

	t.Run("hang", func(t *testing.T) {
		// On a busy host, a short limit may end the guest before its program starts.
		var got outcome
		for _, limit := range []string{"3s", "10s", "60s"} {
			t.Setenv("GOVERBS_GUEST_TIMEOUT", limit)
			got = run(t, testenv, "sh", "-c", "echo '<0>last words' >/dev/kmsg; sleep 1000")
			if got.status != 1 || !strings.Contains(got.stderr, "did not finish within") {
				break
			}
			if strings.Contains(got.stderr, "last words") {
				return
			}
		}
		t.Errorf("got %+v", got)
	})
}
