//go:build linux

package guest

// Data that flows from the server: a stream of messages, or large replies. A
// request holds the size of those. In a result, a message counts as a call.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"testing"
	"time"

	"google.golang.org/grpc"

	"github.com/goverbs/goverbs/internal/testkit/peertools"
	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/rpcload"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/testenv"
)

const regionSize = 1 << 20

// BenchmarkSmallStream receives one stream of 64-byte messages.
func BenchmarkSmallStream(b *testing.B) {
	load := rpcload.Load{Size: 64, Duration: time.Second}
	rounds(b, func() {
		b.ReportMetric(fromRegion(b, streamClient, load).CallsPerS, "messages/s")
		b.ReportMetric(overGRPCFrom(b, grpcStreamClient, load).CallsPerS, "grpc-messages/s")
	})
}

// BenchmarkFromRegion receives 1 MiB at a time from the server's registered
// memory: as one stream, and as four replies at once.
func BenchmarkFromRegion(b *testing.B) {
	load := rpcload.Load{Size: regionSize, Depth: 4, Duration: 1500 * time.Millisecond}
	rounds(b, func() {
		b.ReportMetric(fromRegion(b, streamClient, load).CallsPerS*regionSize/1e6, "stream-MB/s")
		b.ReportMetric(fromRegion(b, replyClient, load).CallsPerS*regionSize/1e6, "reply-MB/s")
		b.ReportMetric(fromRegion(b, bufferClient, load).CallsPerS*regionSize/1e6, "buffer-MB/s")
		b.ReportMetric(peertools.Bulk{Verb: "write", Size: regionSize, Iters: 64}.Theirs(b), "ib_write_bw-MB/s")
	})
}

func fromRegion(b *testing.B, client testenv.Role, load rpcload.Load) result {
	return measure(b, testenv.Command{Role: regionServer}, testenv.Command{Role: client}, load)
}

func sizeRequest(j job) []byte { return []byte(strconv.Itoa(j.Load.Size)) }

// part returns as much of memory as a request asks for.
func part(memory, request []byte) ([]byte, error) {
	size, err := strconv.Atoi(string(request))
	return memory[:size], err
}

var regionServer = testenv.NewRole("region-server", func([]string) error {
	server, err := rpc.NewServer(rpc.Config{})
	if err != nil {
		return err
	}
	memory := make([]byte, regionSize)
	if _, err := server.Register(memory); err != nil {
		return err
	}
	server.Handle("fetch", func(_ context.Context, req *rpc.Request) ([]byte, error) { return part(memory, req.Payload) })
	server.HandleStream("scan", func(_ context.Context, _ *rpc.Request, stream rpc.ServerStream) error {
		request, err := stream.Recv()
		if err != nil {
			return err
		}
		message, err := part(memory, request)
		for err == nil {
			err = stream.Send(message)
		}
		return err
	})
	_, at := testenv.Devices()
	listener, err := server.Listen(context.Background(), "rdma://"+at.IPv4.String()+":0")
	if err != nil {
		return err
	}
	runtime.GC()
	cli.Listening(os.Stderr, listener.URL())
	return listener.Wait()
})

var grpcScan = grpc.StreamDesc{StreamName: "scan", ServerStreams: true, Handler: func(_ any, stream grpc.ServerStream) error {
	var request []byte
	if err := stream.RecvMsg(&request); err != nil {
		return err
	}
	message, err := part(make([]byte, regionSize), request)
	for err == nil {
		err = stream.SendMsg(&message)
	}
	return err
}}

// receive returns the messages a second that recv gives after the warm-up.
func receive(load rpcload.Load, recv func() ([]byte, error)) (perSecond float64, err error) {
	// Reading the clock costs more than a small message, in an emulator.
	batch := max(1, (64<<10)/load.Size)
	for _, duration := range []time.Duration{load.WarmUp, load.Duration} {
		count, start := 0, time.Now()
		for time.Since(start) < duration {
			for range batch {
				if message, err := recv(); err != nil || len(message) != load.Size {
					return 0, errors.Join(err, fmt.Errorf("a message of %d bytes", len(message)))
				}
			}
			count += batch
		}
		perSecond = float64(count) / time.Since(start).Seconds()
	}
	return perSecond, nil
}

func newRPCClientRole(name string, run func(job, *rpc.Client) (perSecond float64, err error)) testenv.Role {
	return newClientRole(name, func(j job) (result, error) {
		client, err := rpc.Dial(context.Background(), j.Address, acrossTheWire())
		if err != nil {
			return result{}, err
		}
		defer client.Close()
		perSecond, err := run(j, client)
		return result{CallsPerS: perSecond}, err
	})
}

var streamClient = newRPCClientRole("stream-client", func(j job, client *rpc.Client) (float64, error) {
	stream, err := client.OpenStream(context.Background(), "scan")
	if err != nil {
		return 0, err
	}
	if err := stream.Send(sizeRequest(j)); err != nil {
		return 0, err
	}
	return receive(j.Load, stream.Recv)
})

var replyClient = newRPCClientRole("reply-client", func(j job, client *rpc.Client) (float64, error) {
	return fetch(j, client, make([]byte, j.Load.Depth*j.Load.Size))
})

var bufferClient = newRPCClientRole("buffer-client", func(j job, client *rpc.Client) (float64, error) {
	buffer, err := client.NewBuffer(j.Load.Depth * j.Load.Size)
	if err != nil {
		return 0, err
	}
	return fetch(j, client, buffer.Bytes())
})

// fetch keeps Depth calls in flight, each with its part of room for the reply.
func fetch(j job, client *rpc.Client, room []byte) (float64, error) {
	calls, size := make([]rpc.Call, j.Load.Depth), j.Load.Size
	for i := range calls {
		calls[i] = rpc.Call{Method: "fetch", Request: sizeRequest(j), Reply: room[i*size:][:0:size]}
		client.Go(context.Background(), &calls[i])
	}
	next := 0
	return receive(j.Load, func() ([]byte, error) {
		call := &calls[next%len(calls)]
		next++
		err := call.Wait()
		reply := call.Reply // only its length is read
		client.Go(context.Background(), call)
		return reply, err
	})
}

var grpcStreamClient = newClientRole("grpc-stream-client", func(j job) (result, error) {
	conn, err := dialGRPC(j.Address)
	if err != nil {
		return result{}, err
	}
	defer conn.Close()
	stream, err := conn.NewStream(context.Background(), &grpcScan, "/bench/scan")
	if err != nil {
		return result{}, err
	}
	if err := stream.SendMsg(new(sizeRequest(j))); err != nil {
		return result{}, err
	}
	var message []byte
	perSecond, err := receive(j.Load, func() ([]byte, error) {
		err := stream.RecvMsg(&message)
		return message, err
	})
	return result{CallsPerS: perSecond}, err
})
