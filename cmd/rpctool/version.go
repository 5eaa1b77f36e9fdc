package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
)

// version is set by make dist. Otherwise the go command's record is used.
var version string

type versionReport struct {
	Version  string `json:"version"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func thisBuild() versionReport {
	var recorded string
	if build, ok := debug.ReadBuildInfo(); ok {
		recorded = build.Main.Version
	}
	return versionReport{
		Version:  cmp.Or(version, recorded, "(devel)"),
		Go:       runtime.Version(),
		Platform: runtime.GOOS + "/" + runtime.GOARCH,
	}
}

func (v versionReport) String() string {
	return fmt.Sprintf("rpctool %s, %s, %s\n", v.Version, v.Go, v.Platform)
}

func newVersionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "version",
		Short:   "Print the version of this binary",
		Example: "  rpctool version --json",
		Args:    cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *asJSON {
			return cli.JSON(cmd.OutOrStdout(), thisBuild())
		}
		_, err := fmt.Fprint(cmd.OutOrStdout(), thisBuild())
		return err
	}
	return cmd
}
