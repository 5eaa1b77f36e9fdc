// Rpctool lists, checks, exercises and measures RDMA devices, and everything
// that goverbs builds on them. Run it without arguments for its commands.
package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/kernel/trace"
	"github.com/goverbs/goverbs/internal/tool/cli"
)

// The groups under which help lists the commands.
const (
	groupHost  = "host"
	groupRPC   = "rpc"
	groupVerbs = "verbs"
	groupData  = "data"
)

// newRootCommand builds the whole tree of commands.
func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "rpctool",
		Short: "Diagnose, exercise and measure RDMA from one static binary",
		Example: `  rpctool doctor                                  # can RDMA work here, and if not, why?
  rpctool serve rdma://0.0.0.0:7471               # on one host
  rpctool bench rdma://192.0.2.2:7471 --size 4K   # on another`,
		Version:       thisBuild().Version,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate(thisBuild().String())
	root.AddGroup(
		&cobra.Group{ID: groupHost, Title: "This host:"},
		&cobra.Group{ID: groupRPC, Title: "RPC:"},
		&cobra.Group{ID: groupVerbs, Title: "Raw verbs between two hosts:"},
		&cobra.Group{ID: groupData, Title: "Shared memory:"},
	)
	root.AddCommand(
		newBenchCommand(),
		newCallCommand(),
		newConfigCommand(),
		newDevicesCommand(),
		newDoctorCommand(),
		newIPCCommand(),
		newMultiQPCommand(),
		newPerfCommand(),
		newPingpongCommand(),
		newRingCommand(),
		newRpingCommand(),
		newRxeCommand(),
		newSelftestCommand(),
		newServeCommand(),
		newTopCommand(),
		newTransferCommand(),
		newVersionCommand(),
	)
	tracing := root.PersistentFlags().Bool("trace", false, "print each kernel command, decoded, to standard error")
	root.PersistentPreRun = func(*cobra.Command, []string) {
		if *tracing {
			trace.Set(func(line string) { fmt.Fprintln(os.Stderr, "trace:", cli.Safe(line)) })
		}
	}
	return root
}

func main() { os.Exit(execute()) }

func execute() int {
	ctx, stop := cli.SignalContext()
	defer stop()
	root := newRootCommand()
	root.InitDefaultCompletionCmd()
	root.InitDefaultHelpCmd()
	ran := false
	prepare(root, &ran)
	cmd, err := root.ExecuteContextC(ctx)
	if err != nil && !ran {
		err = cli.Usagef("%w", err)
	}
	status := cli.ExitStatus(err)
	if err != nil && !errors.Is(err, cli.ErrReported) {
		fmt.Fprintln(os.Stderr, cli.Bad.Paint(os.Stderr, cmd.CommandPath()+":"), cli.SafeLines(err.Error()))
	}
	if status == cli.ExitUsage {
		if !cmd.HasSubCommands() {
			fmt.Fprintln(os.Stderr, "Usage:", cmd.UseLine())
		}
		fmt.Fprintf(os.Stderr, "Run '%s --help' for more.\n", cmd.CommandPath())
	}
	return status
}

// prepare makes cmd and those under it set ran once cobra has accepted the
// command line, since every error before that is one of usage.
func prepare(cmd *cobra.Command, ran *bool) {
	if !cmd.Runnable() {
		cmd.Args, cmd.RunE = cobra.ArbitraryArgs, needSubcommand
	}
	if cmd.Name() == "help" {
		cmd.Args = knownTopic
	}
	addCompletion(cmd)
	if run := cmd.RunE; run != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			*ran = true
			return run(cmd, args)
		}
	}
	for _, sub := range cmd.Commands() {
		prepare(sub, ran)
	}
}

// needSubcommand stands in for cobra's way with a missing or unknown
// subcommand, which is to print help and succeed.
func needSubcommand(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		fmt.Fprint(os.Stderr, cmd.UsageString(), "\n")
		return cli.Usagef("a command is missing")
	}
	cmd.SuggestionsMinimumDistance = 2
	if similar := cmd.SuggestionsFor(args[0]); len(similar) > 0 {
		return cli.Usagef("unknown command %q; did you mean %s?", args[0], strings.Join(similar, " or "))
	}
	return cli.Usagef("unknown command %q", args[0])
}

// knownTopic keeps help from answering an unknown command with its first page.
func knownTopic(help *cobra.Command, args []string) error {
	cmd, rest, err := help.Root().Find(args)
	if err == nil && len(rest) > 0 && cmd.HasSubCommands() {
		err = needSubcommand(cmd, rest)
	}
	return err
}
