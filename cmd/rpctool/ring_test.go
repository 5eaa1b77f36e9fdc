package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/capture"
	"github.com/goverbs/goverbs/testenv"
)

func wantRingSuccess(t *testing.T, p *testenv.Process) testenv.Result {
	t.Helper()
	r := p.Wait()
	if r.Status != 0 {
		t.Fatalf("ended with status %d", r.Status)
	}
	return r
}

func TestRingFromSenderToFile(t *testing.T) {
	a, b := testenv.Devices()
	key := ringtest.Key(t).String()
	dir := t.TempDir()
	header := filepath.Join(t.TempDir(), "obs.hdr")
	check.OK(t, os.WriteFile(header, []byte("\ufeffSOURCE J0437-4715 # a pulsar\r\nBW -400"), 0o600))
	runTool(t, "ring", "create", "-k", "0x"+key, "-b", "413184", "-n", "8")
	disk, _ := startServer(t, "ring", "todisk", "-k", key, "-D", dir, "-s")
	receiver, address := startServer(t, "ring", "capture", b.IPv4.String()+":0", "-k", key, "--header", header, "-s", "--json")
	status := decode[ringbuf.Status](t, runTool(t, "ring", "status", "-k", key, "--json").Stdout)
	if status.FreeBytes != 8*413184 || status.Writer.PID != receiver.Pid() || status.Readers[0].PID != disk.Pid() {
		t.Errorf("status: %+v", status)
	}
	runTool(t, "ring", "send", address, "--bytes", "1M", "--source", a.IPv4.String())
	if stats := decode[capture.Stats](t, wantRingSuccess(t, receiver).Stdout); stats.Bytes != 1<<20 {
		t.Errorf("captured %+v", stats)
	}
	file := strings.TrimSpace(wantRingSuccess(t, disk).Stdout)
	var want []byte
	for len(want) < 1<<20 {
		want = binary.LittleEndian.AppendUint64(want, uint64(len(want)))
	}
	_, got := ringtest.ReadFiles(t, dir)
	ringtest.Equal(t, got, want)
	keys := decode[map[string]string](t, runTool(t, "ring", "header", file, "--json").Stdout)
	if keys["SOURCE"] != "J0437-4715" || keys["BW"] != "-400" || !strings.HasPrefix(filepath.Base(file), keys["UTC_START"]+"_") {
		t.Errorf("%s has the header %v", file, keys)
	}
	runTool(t, "ring", "destroy", "-k", key)
	wantFailure(t, 1, "no ring has this key", "ring", "status", "-k", key)
}

func TestRingFullDiskAndSIGTERM(t *testing.T) {
	const block = 64 << 10
	ring := ringtest.New(t, ringbuf.Config{BlockSize: block, Blocks: 8})
	small := t.TempDir()
	large := t.TempDir()
	key, data := ring.Key().String(), ringtest.Data(1, 6*block+5)
	if err := syscall.Mount("tmpfs", small, "tmpfs", 0, "size=160k"); err != nil {
		t.Fatalf("mounting a small disk: %v", err)
	}
	t.Cleanup(func() { check.OK(t, syscall.Unmount(small, 0)) })
	runTool(t, "ring", "fromdisk", "--whole-files", "-k", key, ringtest.WriteFile(t, "SOURCE Vela\n", data))
	wantFailure(t, 1, "no space left on device; block 2 and all after it remain", "ring", "todisk", "-k", key, "-D", small)

	disk, _ := startServer(t, "ring", "todisk", "-k", key, "-D", large, "--json")
	disk.WaitFor(".dada")
	disk.Signal(syscall.SIGTERM)
	if file := decode[fileReport](t, wantRingSuccess(t, disk).Stdout); filepath.Dir(file.File) != large || file.Bytes == 0 {
		t.Errorf("todisk reported %+v", file)
	}
	_, first := ringtest.ReadFiles(t, small)
	_, second := ringtest.ReadFiles(t, large)
	ringtest.Equal(t, append(first, second...), data)
}

func TestRingStaticSetUpAndRefusals(t *testing.T) {
	if testing.Short() {
		t.Skip("many processes")
	}
	ring := ringtest.New(t, ringbuf.Config{BlockSize: ringtest.BlockSize, Blocks: 8})
	a, b := testenv.Devices()
	args := []string{"ring", "capture", b.IPv4.String() + ":0", "-k", ring.Key().String(), "--header", ringtest.WriteFile(t, "SOURCE Vela\n", nil)}
	receiver, _ := startServer(t, append(args, "--peer", a.IPv4.String(), "--peer-qpn", "0x11")...)
	if stride := receiver.WaitFor("stride "); stride != "413696" {
		t.Errorf("stride %s", stride)
	}
	receiver.Signal(syscall.SIGINT)
	wantRingSuccess(t, receiver)
	wantFailure(t, 1, "412800 and 421056", append(args, "--mode", "udp", "--packet-size", "8256", "--arrival-order")...)
	wantFailure(t, 2, "--arrival-order", append(args, "--mode", "udp")...)
	wantFailure(t, 2, "--threads needs --format vdif", append(args, "--threads", "1")...)
	wantFailure(t, 2, "1 to 8 bytes wide", append(args, "--mode", "udp", "--seq-width", "9")...)
	wantFailure(t, 2, "either --file or --bytes", "ring", "send", args[2])
	wantFailure(t, 2, "hexadecimal", "ring", "create", "-k", "ring")
}

func TestRingFormatsFromSenderToFilesWithMetrics(t *testing.T) {
	header := ringtest.WriteFile(t, "SOURCE Vela\n", nil)
	for name, c := range map[string]struct {
		both, capture, send string
		size, gap           int64
	}{
		"vdif": {"--format vdif --packet-size 1024 --frames-per-second 3", "--threads 0-2", "--threads 0,2 --bytes 7936", 12 << 10, 4 << 10},
		"spead": {
			"--format spead --heap-size 2K --timestamp-step 0x200 --item 0x4103=0-256/256", "--header " + header + " 127.0.0.1:0",
			"--flavour 64-40 --bytes 6K", 8 << 10, 2 << 10,
		},
		"sources": {"--mode udp --packet-size 1040 --strip 16 --seq-width 8 --id-offset 8 --id-width 1 --ids 4,1", "--header " + header, "--bytes 3K", 4 << 10, 1 << 10},
	} {
		t.Run(name, func(t *testing.T) {
			if testing.Short() && name != "vdif" {
				t.Skip("many processes")
			}
			key, dir := ringtest.New(t, ringbuf.Config{BlockSize: 4 << 10, Blocks: 8}).Key().String(), t.TempDir()
			words := func(parts ...string) []string { return strings.Fields(strings.Join(parts, " ")) }
			disk, _ := startServer(t, words("ring todisk --metrics 127.0.0.1:0 -k", key, "-D", dir)...)
			log := filepath.Join(t.TempDir(), "gaps")
			receiver, address := startServer(t, words("ring capture 127.0.0.1:0 --metrics 127.0.0.1:0 -k", key, "--gaps", log, c.both, c.capture)...)
			runTool(t, words("ring send --tos 104", address, c.both, c.send)...)
			disk.WaitFor(".dada")
			wantRingMetric(t, receiver, "capture_bytes_total", key, c.size)
			wantRingMetric(t, receiver, "ring_blocks", key, 8)
			wantRingMetric(t, disk, "todisk_gap_bytes_total", key, c.gap)
			if lists := check.Must(filepath.Glob(dir + "/*.dada.gaps")); len(lists) != 1 || len(check.Must(os.ReadFile(log))) == 0 {
				t.Errorf("the gaps are in %q, or not in the log", lists)
			}
		})
	}
}

func wantRingMetric(t *testing.T, p *testenv.Process, name, key string, value int64) {
	t.Helper()
	url, want := p.WaitFor("metrics at "), fmt.Sprintf("\ngoverbs_%s{key=%q} %d\n", name, key, value)
	check.Eventually(t, want, func() bool {
		response := check.Must(http.Get(url))
		defer response.Body.Close()
		return strings.Contains(string(check.Must(io.ReadAll(response.Body))), want)
	})
}
