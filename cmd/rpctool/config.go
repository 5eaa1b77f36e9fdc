package main

import (
	"bytes"
	"encoding/json"
	"maps"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/rpc"
)

func newConfigCommand() *cobra.Command {
	check := &cobra.Command{
		Use:   "check FILE",
		Short: "Validate a file's msg block, and print the settings in effect",
		Long: `Validate the msg block of an application's JSON file, and print every setting,
with the default where the file has none. The output of --json is such a file.

No device is opened. Queue sizes beyond a device's limits are clamped when a
connection is made; serve, call and bench log what was granted with --verbose.`,
		Example: "  rpctool config check app.json",
		Args:    cobra.ExactArgs(1),
	}
	asJSON := jsonFlag(check)
	check.RunE = func(_ *cobra.Command, args []string) error {
		cfg, err := rpc.LoadConfig(args[0])
		if err != nil {
			return err
		}
		if *asJSON {
			return cli.JSON(os.Stdout, map[string]rpc.Config{"msg": cfg.WithDefaults()})
		}
		return printSettings(cfg)
	}
	cmd := &cobra.Command{Use: "config", Short: "Check a configuration file", GroupID: groupRPC}
	cmd.AddCommand(check)
	return cmd
}

func printSettings(cfg rpc.Config) error {
	settings, err := settingsInEffect(cfg)
	if err != nil {
		return err
	}
	defaults, err := settingsInEffect(rpc.Config{})
	if err != nil {
		return err
	}
	// These have no default value, and are left out of the JSON unless set.
	for _, key := range []string{"rdma_gid_index", "spin_us"} {
		defaults["rdma"][key] = []byte("automatic")
		if settings["rdma"][key] == nil {
			settings["rdma"][key] = defaults["rdma"][key]
		}
	}
	table := cli.NewTable("SETTING", ">VALUE", ">DEFAULT")
	for _, section := range []string{"client", "server", "rdma"} {
		for _, key := range slices.Sorted(maps.Keys(settings[section])) {
			value, standard := settings[section][key], defaults[section][key]
			style := cli.Bold
			if bytes.Equal(value, standard) {
				style = cli.Plain
			}
			table.Row(section+"."+key, cli.Styled{Style: style, Text: string(value)}, cli.Styled{Style: cli.Faint, Text: string(standard)})
		}
	}
	return table.Print(os.Stdout)
}

// settingsInEffect returns values as a file would give them, by section and key.
func settingsInEffect(cfg rpc.Config) (sections map[string]map[string]json.RawMessage, err error) {
	data, err := json.Marshal(cfg.WithDefaults())
	if err == nil {
		err = json.Unmarshal(data, &sections)
	}
	return sections, err
}
