package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/conformance"
	"github.com/goverbs/goverbs/uverbs"
)

type selftestReport struct {
	Device      string               `json:"device"`
	PeerDevice  string               `json:"peer_device"`
	Passed      int                  `json:"passed"`
	Failed      int                  `json:"failed"`
	Unsupported int                  `json:"unsupported"`
	Cases       []conformance.Result `json:"cases"`
	// NotOffered has the cases of an optional transport that a device lacks.
	NotOffered []string `json:"not_offered,omitempty"`
}

func newSelftestCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "selftest",
		Short: "Run every verb on a device and check the data",
		Long: `Run each operation on each queue pair type, and the ways in which they fail, in
loopback or towards a second device of this host. What the device lacks is listed
as unsupported. The exit status is 1 if a case failed.`,
		Example: `  rpctool selftest -d mlx5_0
  rpctool selftest -d mlx5_0 --peer-device mlx5_1 --run window/`,
		Args:    cobra.NoArgs,
		GroupID: groupHost,
	}
	selector, asJSON := selectorFlags(cmd), jsonFlag(cmd)
	peerDevice := cmd.Flags().String("peer-device", "", "a second device, which answers the first")
	only := cmd.Flags().String("run", "", "run only the cases whose names contain this")
	var tos uint8
	tosFlag(cmd, &tos)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cases := slices.DeleteFunc(conformance.Cases(), func(c conformance.Case) bool {
			return !strings.Contains(c.Name, strings.ToLower(*only))
		})
		if len(cases) == 0 {
			return cli.Usagef("no case has %q in its name", *only)
		}
		requester, err := uverbs.Choose(*selector)
		responder := requester
		if err == nil && *peerDevice != "" {
			responder, err = uverbs.Choose(uverbs.Selector{Device: *peerDevice, Peer: requester.GID.Addr()})
		}
		if err != nil {
			return err
		}
		report, err := selftest(cmd.Context(), requester, responder, cases, tos, !*asJSON)
		if err == nil && *asJSON {
			err = cli.JSON(os.Stdout, report)
		}
		if err == nil && report.Failed > 0 {
			return cli.ErrReported
		}
		return err
	}
	return cmd
}

func selftest(ctx context.Context, requester, responder uverbs.Address, cases []conformance.Case, tos uint8, verbose bool) (selftestReport, error) {
	report := selftestReport{Device: requester.Device, PeerDevice: responder.Device}
	suite, err := conformance.Open(requester, responder)
	if err != nil {
		return report, err
	}
	defer suite.Close()
	suite.TOS = tos
	for _, c := range cases {
		result := suite.Run(ctx, c)
		if ctx.Err() != nil {
			return report, context.Cause(ctx)
		}
		if result.Outcome == conformance.NotOffered {
			report.NotOffered = append(report.NotOffered, result.Name)
			continue
		}
		report.Cases = append(report.Cases, result)
		style, count := cli.Good, &report.Passed
		switch result.Outcome {
		case conformance.Failed:
			style, count = cli.Bad, &report.Failed
		case conformance.Unsupported:
			style, count = cli.Warning, &report.Unsupported
		}
		*count++
		if verbose {
			outcome := style.Paint(os.Stdout, fmt.Sprintf("%-11s", result.Outcome))
			fmt.Println(outcome, strings.TrimSpace(result.Name+"  "+cli.Safe(result.Detail)))
		}
	}
	if verbose && len(report.NotOffered) > 0 {
		fmt.Println("not run, since a device doesn't offer that transport:", strings.Join(report.NotOffered, ", "))
	}
	if verbose {
		fmt.Printf("%s to %s: %d passed, %d failed, %d unsupported\n",
			describeAddress(requester), describeAddress(responder), report.Passed, report.Failed, report.Unsupported)
	}
	return report, nil
}
