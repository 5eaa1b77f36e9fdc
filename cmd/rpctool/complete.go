package main

import (
	"net"
	"strings"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/uverbs"
)

// flagOffers completes the values of flags, by their names.
var flagOffers = map[string]cobra.CompletionFunc{
	"device": offerDevices, "peer-device": offerDevices,
	"config": offerFiles, "file": offerFiles, "header": offerFiles,
	"dir":       cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs),
	"method":    offerMethods,
	"type":      offer("rc", "uc", "ud"),
	"mtu":       offer("256", "512", "1024", "2048", "4096"),
	"mode":      offer("write", "send", "ud", "raw", "udp"),
	"on-full":   offer("block", "drop"),
	"seq-order": offer("big", "little"),
}

// argumentOffers completes arguments, by their words in the usage line.
var argumentOffers = map[string]cobra.CompletionFunc{
	"URL": offerSchemes, "PEER": offerSchemes,
	"FILE":   offerFiles,
	"METHOD": offerMethods,
	"DEVICE": offerDevices,
	"NETDEV": offerInterfaces,
}

var (
	offerFiles   = cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault)
	offerMethods = offer("echo", "sink", "sleep")
	offerSchemes = cobra.FixedCompletions([]string{"rdma://", "tcp://", "shm://"}, cobra.ShellCompDirectiveNoFileComp|cobra.ShellCompDirectiveNoSpace)
)

func addCompletion(cmd *cobra.Command) {
	cmd.CompletionOptions.SetDefaultShellCompDirective(cobra.ShellCompDirectiveNoFileComp)
	for name, offers := range flagOffers {
		_ = cmd.RegisterFlagCompletionFunc(name, offers) // It fails if cmd has no such flag.
	}
	if cmd.ValidArgs == nil && cmd.ValidArgsFunction == nil {
		cmd.ValidArgsFunction = offerArgument
	}
}

func offerArgument(cmd *cobra.Command, args []string, begun string) ([]string, cobra.ShellCompDirective) {
	words := strings.Fields(cmd.Use)
	at := 1 + len(args)
	if strings.HasSuffix(cmd.Use, "...") {
		at = min(at, len(words)-1)
	}
	if at < len(words) {
		if offers := argumentOffers[strings.Trim(words[at], "[].")]; offers != nil {
			return offers(cmd, args, begun)
		}
	}
	return nil, cobra.ShellCompDirectiveNoFileComp
}

func offer(words ...string) cobra.CompletionFunc {
	return cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp)
}

func offerDevices(*cobra.Command, []string, string) (names []string, _ cobra.ShellCompDirective) {
	devices, _ := uverbs.Devices()
	for _, d := range devices {
		names = append(names, d.Name)
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

func offerInterfaces(*cobra.Command, []string, string) (names []string, _ cobra.ShellCompDirective) {
	links, _ := net.Interfaces()
	for _, link := range links {
		names = append(names, link.Name)
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}
