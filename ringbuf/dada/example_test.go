package dada_test

import (
	"fmt"
	"log"

	"github.com/goverbs/goverbs/ringbuf/dada"
)

func ExampleHeader() {
	h, err := dada.ParseHeader([]byte("SOURCE unset # the pulsar\r\nBYTES_PER_SECOND 1.6e9"))
	if err != nil {
		log.Fatal(err)
	}
	if err := h.Set("SOURCE", "J0437-4715"); err != nil {
		log.Fatal(err)
	}
	fmt.Print(h)
	fmt.Println(h.Int("BYTES_PER_SECOND"))
	// Output:
	// SOURCE       J0437-4715             # the pulsar
	// BYTES_PER_SECOND 1.6e9
	// 1600000000 <nil>
}
