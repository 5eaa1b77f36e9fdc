package protocodec_test

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"testing"

	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/protocodec"
)

func ExampleMethod() {
	length := protocodec.Method[wrapperspb.StringValue, wrapperspb.Int64Value]("text.Length")

	ctx := context.Background()
	server, err := rpc.NewServer(rpc.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	length.Handle(server, func(_ context.Context, in *wrapperspb.StringValue) (*wrapperspb.Int64Value, error) {
		return wrapperspb.Int64(int64(len(in.GetValue()))), nil
	})
	listener, err := server.Listen(ctx, "tcp://127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}

	client, err := rpc.Dial(ctx, listener.URL(), rpc.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	reply, err := length.Call(ctx, client, wrapperspb.String("hello"))
	fmt.Println(reply.GetValue(), err)
	// Output: 5 <nil>
}

func TestCodecFillsTheBufferAndKeepsNothing(t *testing.T) {
	codec := protocodec.Method[wrapperspb.BytesValue, wrapperspb.BytesValue]("m").Request
	want := bytes.Repeat([]byte("data"), 1000)
	var room []byte
	data, err := codec.Marshal(wrapperspb.Bytes(want), func(size int) []byte { room = make([]byte, size); return room })
	if err != nil || len(data) != len(room) || &data[0] != &room[0] {
		t.Fatalf("%d bytes did not go into the buffer of %d: %v", len(data), len(room), err)
	}
	var got wrapperspb.BytesValue
	if err := codec.Unmarshal(data[:len(data)-1], &got); err == nil {
		t.Error("a message that is cut short was decoded")
	}
	err = codec.Unmarshal(data, &got)
	clear(data)
	if err != nil || !bytes.Equal(got.GetValue(), want) {
		t.Errorf("the message changed with the data that it came from: %v", err)
	}
}
