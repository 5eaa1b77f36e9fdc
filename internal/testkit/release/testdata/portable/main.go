package main

import (
	"context"
	"log"

	"github.com/goverbs/goverbs/rpc"
)

func main() {
	server, err := rpc.NewServer(rpc.Config{})
	if err != nil {
		log.Fatal(err)
	}
	listener, err := server.Listen(context.Background(), "tcp://127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	log.Print(rpc.Dial(context.Background(), listener.URL(), rpc.Config{}))
}
