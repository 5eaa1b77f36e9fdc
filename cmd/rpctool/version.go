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

func init() {
	cmd := &cobra.Command{
		Use:     "version",
		Short:   "Print the version of this binary",
		Example: "  rpctool version --json",
		Args:    cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	if build, ok := debug.ReadBuildInfo(); ok {
		version = cmp.Or(version, build.Main.Version)
	}
	result := struct {
		Version  string `json:"version"`
		Go       string `json:"go"`
		Platform string `json:"platform"`
	}{cmp.Or(version, "(devel)"), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH}
	line := fmt.Sprintf("rpctool %s, %s, %s\n", result.Version, result.Go, result.Platform)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *asJSON {
			return cli.JSON(cmd.OutOrStdout(), result)
		}
		_, err := fmt.Fprint(cmd.OutOrStdout(), line)
		return err
	}
	root.Version = result.Version
	root.SetVersionTemplate(line)
	root.AddCommand(cmd)
}
