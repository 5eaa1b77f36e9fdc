package main

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/stripefile"
	"github.com/goverbs/goverbs/uverbs/multiqp"
)

// multiqpRun is one end's settings.
type multiqpRun struct {
	config  multiqp.Config
	address string
	file    string
	asJSON  *bool
}

type transferReport struct {
	Bytes   int64      `json:"bytes"`
	Seconds float64    `json:"seconds"`
	MBPerS  float64    `json:"mb_per_s"`
	Device  string     `json:"device"`
	MTU     int        `json:"mtu"`
	QPs     []qpReport `json:"qps"`
}

type qpReport struct {
	Number    uint32 `json:"number"`
	FlowLabel uint32 `json:"flow_label"`
	Bytes     uint64 `json:"bytes"`
	Failures  int    `json:"failures"`
	Error     string `json:"error,omitempty"`
}

func newMultiQPCommand() *cobra.Command {
	parent := &cobra.Command{
		Use:   "multiqp",
		Short: "Exchange messages or stripe a file over 1 to 16 queue pairs",
		Long: `Without --file, exchange a message each way on every queue pair, with another
rpctool or with the C programs rdma_server and rdma_client. With --file on both
ends, the client's file goes to the server, striped over the queue pairs.

PORT is 18515 and NUM_QP 4 by default. DEVICE and GID_INDEX are chosen by address
if they are left out or given as "auto".`,
		GroupID: groupVerbs,
	}
	server := &cobra.Command{
		Use:   "server [DEVICE] [PORT] [GID_INDEX] [NUM_QP]",
		Short: "Serve one client",
		Example: `  rpctool multiqp server rxe0 18515 1 4
  rpctool multiqp server --file copy.img`,
		Args: cobra.MaximumNArgs(4),
	}
	run := multiqpFlags(server, "receive a striped stream into this file, which is replaced only once all has come")
	server.RunE = func(cmd *cobra.Command, args []string) error {
		if err := run.parse("", args); err != nil {
			return err
		}
		return unlessStopped(cmd.Context(), run.serve(cmd.Context()))
	}
	client := &cobra.Command{
		Use:   "client HOST [DEVICE] [PORT] [GID_INDEX] [NUM_QP]",
		Short: "Connect to a server",
		Example: `  rpctool multiqp client 127.0.0.1 rxe0 18515 1 4
  rpctool multiqp client 192.0.2.2 --file disk.img`,
		Args: cobra.RangeArgs(1, 5),
	}
	dial := multiqpFlags(client, "send this file or pipe, striped")
	client.RunE = func(cmd *cobra.Command, args []string) error {
		if err := dial.parse(args[0], args[1:]); err != nil {
			return err
		}
		if dial.file != "" {
			return dial.sendFile(cmd.Context())
		}
		return dial.exchange(cmd.Context())
	}
	parent.AddCommand(server, client)
	return parent
}

func multiqpFlags(cmd *cobra.Command, fileUsage string) *multiqpRun {
	run := &multiqpRun{asJSON: jsonFlag(cmd)}
	cmd.Flags().StringVar(&run.file, "file", "", fileUsage)
	cmd.Flags().DurationVar(&run.config.Timeout, "timeout", 10*time.Second, "how long the handshake, and the exchange, may take")
	cmd.Flags().DurationVar(&run.config.OutageTimeout, "outage-timeout", time.Minute, "how long a file's transfer waits while no queue pair works")
	tosFlag(cmd, &run.config.TOS)
	return run
}

func (r *multiqpRun) parse(host string, given []string) error {
	args := []string{"auto", strconv.Itoa(defaultTCPPort), "auto", "4"}
	copy(args, given)
	if !strings.EqualFold(args[0], "auto") {
		r.config.Device.Device = args[0]
	}
	port, err := strconv.ParseUint(args[1], 10, 16)
	if err != nil {
		return cli.Usagef("PORT is %q; it must be from 0 to 65535", args[1])
	}
	r.address = tcpAddress(host, uint16(port))
	if !strings.EqualFold(args[2], "auto") {
		if r.config.Device.GIDIndex, err = parseGIDIndex(args[2]); err != nil {
			return cli.Usagef("GID_INDEX is %q; %w", args[2], err)
		}
	}
	if r.config.QPs, err = strconv.Atoi(args[3]); err != nil || r.config.QPs < 1 || r.config.QPs > multiqp.MaxQPs {
		return cli.Usagef("NUM_QP is %q; it must be from 1 to %d", args[3], multiqp.MaxQPs)
	}
	if r.config.Timeout <= 0 {
		return cli.Usagef("--timeout is %v; it must be positive", r.config.Timeout)
	}
	if r.config.OutageTimeout <= 0 {
		return cli.Usagef("--outage-timeout is %v; it must be positive", r.config.OutageTimeout)
	}
	return nil
}

func (r *multiqpRun) serve(ctx context.Context) error {
	listener, err := multiqp.Listen(ctx, r.address, r.config)
	if err != nil {
		return err
	}
	defer listener.Close()
	if r.file != "" {
		return r.receiveFile(ctx, listener)
	}
	cli.Listening(os.Stderr, listener.Addr().String())
	requests := make([][]byte, r.config.QPs)
	if err := listener.Answer(ctx, func(qp int, request []byte) []byte {
		requests[qp] = request
		return fmt.Appendf(nil, "Hello from the goverbs server, on QP %d", qp)
	}); err != nil {
		return err
	}
	return r.printMessages(requests)
}

func (r *multiqpRun) exchange(ctx context.Context) error {
	answers, err := multiqp.Exchange(ctx, r.address, r.config, func(qp int) []byte {
		return fmt.Appendf(nil, "Hello from the goverbs client, on QP %d", qp)
	})
	if err != nil {
		return err
	}
	return r.printMessages(answers)
}

func (r *multiqpRun) printMessages(messages [][]byte) error {
	texts := make([]string, len(messages))
	for qp, message := range messages {
		texts[qp], _, _ = strings.Cut(string(message), "\x00")
	}
	if *r.asJSON {
		return cli.JSON(os.Stdout, map[string][]string{"received": texts})
	}
	for qp, text := range texts {
		fmt.Printf("QP %d received %d bytes: %s\n", qp, len(messages[qp]), cli.Safe(text))
	}
	_, err := fmt.Printf("RDMA data transfer complete, on %d QPs\n", len(messages))
	return err
}

func (r *multiqpRun) sendFile(ctx context.Context) error {
	result, err := stripefile.Send(ctx, r.file, r.address, r.config, func(size int64) stripefile.Progress {
		return cli.ByteProgress(os.Stderr, "sending", size)
	})
	if err != nil {
		return err
	}
	return r.printTransfer("sent", result)
}

func (r *multiqpRun) receiveFile(ctx context.Context, listener *multiqp.Listener) error {
	result, err := stripefile.Receive(ctx, r.file, listener,
		func() { cli.Listening(os.Stderr, listener.Addr().String()) },
		func() stripefile.Progress { return cli.ByteProgress(os.Stderr, "receiving", 0) })
	if err != nil {
		return err
	}
	return r.printTransfer("received", result)
}

func (r *multiqpRun) printTransfer(done string, result stripefile.Result) error {
	size, elapsed := result.Bytes, result.Elapsed
	stats := result.Stats
	if *r.asJSON {
		report := transferReport{
			Bytes: size, Seconds: elapsed.Seconds(), MBPerS: float64(size) / 1e6 / elapsed.Seconds(),
			Device: stats.Address.Device, MTU: int(stats.MTU), QPs: make([]qpReport, len(stats.QPs)),
		}
		for i, qp := range stats.QPs {
			report.QPs[i] = qpReport{Number: qp.Number, FlowLabel: qp.FlowLabel, Bytes: qp.BytesSent + qp.BytesReceived, Failures: qp.Failures}
			if qp.Err != nil {
				report.QPs[i].Error = qp.Err.Error()
			}
		}
		return cli.JSON(os.Stdout, report)
	}
	fmt.Printf("%s %d bytes in %s, %s, on %s with an MTU of %d\n",
		done, size, cli.Latency(elapsed), cli.Rate(float64(size)/elapsed.Seconds()), describeAddress(stats.Address), stats.MTU)
	table := cli.NewTable(">QP", ">NUMBER", ">FLOW LABEL", ">CARRIED", ">FAILURES", "STATE")
	for i, qp := range stats.QPs {
		state := cli.Styled{Style: cli.Good, Text: "working"}
		if qp.Err != nil {
			state = cli.Styled{Style: cli.Bad, Text: qp.Err.Error()}
		}
		table.Row(i, qp.Number, fmt.Sprintf("%#05x", qp.FlowLabel), cli.Bytes(qp.BytesSent+qp.BytesReceived), qp.Failures, state)
	}
	return table.Print(os.Stdout)
}
