package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/doctor"
	"github.com/goverbs/goverbs/testenv"
)

// Package doctor's own tests produce each finding.
func TestDoctorPrintsAndExits(t *testing.T) {
	a, b := testenv.Devices()
	if report := decode[doctor.Report](t, runTool(t, "doctor", "--json").Stdout); !report.OK ||
		slices.ContainsFunc(report.Findings, func(f doctor.Finding) bool { return f.Level != doctor.OK }) {
		t.Errorf("on a healthy host: %+v", report)
	}
	url := fmt.Sprintf("rdma://%s:9", b.IPv4)
	r := testenv.Start(t, tool(t, "doctor", url, "--source", a.IPv4.String(), "--timeout", "1m")).Wait()
	if r.Status != 1 || !strings.Contains(r.Stdout, "FAIL") || !strings.Contains(r.Stdout, "fix: rpctool serve "+url) {
		t.Errorf("with no server: %+v", r)
	}
	wantFailure(t, 2, "must be a URL", "doctor", "192.0.2.2")
}
