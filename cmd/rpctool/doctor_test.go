package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/tool/doctor"
	"github.com/goverbs/goverbs/testenv"
)

// Package doctor's own tests produce each finding.
func TestDoctorPrintsAndExits(t *testing.T) {
	a, b := testenv.Devices()
	if report := decode[doctor.Report](t, runTool(t, "doctor", "--json").Stdout); !report.OK ||
		slices.ContainsFunc(report.Findings, func(f doctor.Finding) bool { return f.Level != doctor.OK }) {
		t.Errorf("on a healthy host: %+v", report)
	}
	url := "rdma://" + b.IPv4.String() + ":9"
	r := testenv.Start(t, tool(t, "doctor", url, "--source", a.IPv4.String(), "--timeout", "1m")).Wait()
	if r.Status != 1 || !strings.Contains(r.Stdout, "FAIL") || !strings.Contains(r.Stdout, "fix: rpctool serve "+url) {
		t.Errorf("with no server: %+v", r)
	}
	wantFailure(t, 2, "must be a URL", "doctor", "192.0.2.2")
}

func TestDoctorDoesNotLogItsFailedProbes(t *testing.T) {
	a, b := testenv.Devices()
	url := testenv.Start(t, tool(t, "serve", "rdma://"+b.IPv4.String()+":0")).WaitFor("listening on ")
	b.SetWireMTU(t, 1500)
	config := filepath.Join(t.TempDir(), "impatient.json")
	check.OK(t, os.WriteFile(config, []byte(`{"msg": {"rdma": {"ack_timeout_us": 30000}}}`), 0o600))
	r := testenv.Start(t, tool(t, "doctor", url, "--source", a.IPv4.String(), "--config", config, "--timeout", "1m")).Wait()
	if r.Status != 1 || !strings.Contains(r.Stdout, "accepts a connection") || r.Stderr != "" {
		t.Errorf("over a path that swallows large packets: %+v", r)
	}
}

func TestDoctorHoldsTheConfigAgainstMemlock(t *testing.T) {
	for _, c := range []struct {
		blocks, size int
		level        doctor.Level
		seen         string
	}{
		{64, 8192, doctor.OK, "8 MiB holds the RPC pools of 1 MiB"},
		{4096, 8192, doctor.Warning, "8 MiB, and the RPC pools may grow to 32.5 MiB"},
		{64, 1 << 20, doctor.Failure, "16 KiB, and one RPC connection needs 20 KiB"},
	} {
		pools := fmt.Sprintf(`{"metadata_memory_pool_capacity": %d, "metadata_memory_pool_element_size_byte": %d, "data_memory_pool_capacity": 64}`, c.blocks, c.size)
		command := tool(t, "doctor", "--json", "--config", "/dev/stdin")
		command.Path, command.Args = "sh", append([]string{"-c", `echo "$CONFIG" | "$0" "$@"`, command.Path}, command.Args...)
		command.Env = []string{fmt.Sprintf(`CONFIG={"msg": {"client": %s, "server": %[1]s}}`, pools)}
		command.NonRoot, command.Memlock = true, 8<<20
		status := 0
		if c.level == doctor.Failure {
			command.Memlock, status = 16<<10, 1
		}
		r := testenv.Start(t, command).Wait()
		if r.Status != status || !slices.ContainsFunc(decode[doctor.Report](t, r.Stdout).Findings, func(f doctor.Finding) bool {
			return strings.HasPrefix(f.ID, "memlock") && f.Level == c.level && strings.Contains(f.Seen, c.seen)
		}) {
			t.Errorf("want status %d and the %s %q", status, c.level, c.seen)
		}
	}
}
