// Kvcache hands a paged KV cache from one process to another. Without arguments
// it fills a cache and prints a ticket. Given that, it fetches some of the pages.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/goverbs/goverbs/transfer"
)

const pageSize, pages = 16 << 10, 64

func main() {
	engine := must(transfer.Open(transfer.Config{}))
	defer engine.Close()
	if len(os.Args) < 2 {
		prefill(context.Background(), engine)
	} else {
		decode(context.Background(), engine, os.Args[1])
	}
}

func prefill(ctx context.Context, engine *transfer.Engine) {
	cache := must(engine.Alloc(pages*pageSize, transfer.RemoteRead))
	for page := range pages {
		copy(cache.Bytes()[page*pageSize:], fmt.Sprintf("keys and values of page %02d", page))
	}
	ticket := must(engine.Export(transfer.RemoteRead, cache.All()))
	fmt.Println(ticket)
	fmt.Printf("%s\n", must(ticket.Receive(ctx))) // now the pages may be reused
}

func decode(ctx context.Context, engine *transfer.Engine, ticket string) {
	remote := must(engine.Connect(ctx, ticket))
	pageTable := []int{42, 7, 19} // where the request's pages lie in the other cache
	cache := must(engine.Alloc(pages*pageSize, transfer.Local))
	batch := transfer.Batch{Op: transfer.Read, Notification: []byte("request 1 has its pages")}
	for i, page := range pageTable {
		item := transfer.Item{Local: cache, LocalOffset: i * pageSize, RemoteOffset: page * pageSize, Length: pageSize}
		batch.Items = append(batch.Items, item)
	}
	if err := remote.Do(ctx, &batch); err != nil {
		log.Fatal(err)
	}
	for i := range pageTable {
		fmt.Printf("%.26s\n", cache.Bytes()[i*pageSize:])
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
