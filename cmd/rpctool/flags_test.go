package main

import (
	"testing"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

func TestTOSFlag(t *testing.T) {
	var tos uint8
	cmd := new(cobra.Command)
	tosFlag(cmd, &tos)
	for _, text := range []string{"104", "0104", "0x68", "0X68"} {
		tos = 0
		check.OK(t, cmd.Flags().Set("tos", text))
		if tos != 104 {
			t.Errorf("--tos %s gives %d, want 104", text, tos)
		}
	}
	for _, text := range []string{"256", "-1", "", "af31"} {
		check.Says(t, cmd.Flags().Set("tos", text), "from 0 to 255")
	}
}
