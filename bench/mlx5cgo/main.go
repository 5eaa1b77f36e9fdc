//go:build cgo

// Mlx5cgo does the mlx5 oracle's post-and-poll work through cgo and libmlx5, one
// call for each post and each poll, as a Go binding of libibverbs would. It takes
// the batch size and the number of rounds, and prints each round's nanoseconds
// per message. BenchmarkCgo runs it on the oracle.
package main

/*
#cgo CFLAGS: -O2 -I${SRCDIR}/../../internal/provider/mlx5/testdata/oracle
#cgo LDFLAGS: -libverbs -ldl
#cgo nocallback post_batch
#cgo nocallback poll_batch
#include "bench.h"
*/
import "C"

import (
	"bufio"
	"errors"
	"fmt"
	"log"
	"os"
	"strconv"
	"time"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: mlx5cgo BATCH ROUNDS")
	}
	batch, batchErr := strconv.Atoi(os.Args[1])
	rounds, roundsErr := strconv.Atoi(os.Args[2])
	if err := errors.Join(batchErr, roundsErr); err != nil {
		log.Fatal(err)
	}
	out := bufio.NewWriter(os.Stdout)
	C.set_up(C.int(batch))
	for range rounds {
		fmt.Fprintf(out, "%.2f\n", float64(round(C.int(batch)))/C.ROUND_SIZE)
	}
	if err := out.Flush(); err != nil {
		log.Fatal(err)
	}
}

func round(batch C.int) time.Duration {
	C.prepare_round()
	start := time.Now()
	for sent := C.int(0); sent < C.ROUND_SIZE; sent += batch {
		if C.post_batch() != 0 || C.poll_batch(batch) != batch {
			log.Fatal("a post or a poll failed")
		}
	}
	elapsed := time.Since(start)
	C.check_round(batch)
	return elapsed
}
