package mlx5test

// The post-and-poll benchmarks go in rounds, since the CQEs of each have to be
// written before its clock starts.

import (
	"slices"
	"strconv"
	"strings"
	"testing"
)

// RoundSize is the number of messages in a round, as in the oracle's bench.h.
const RoundSize = 512

// Rounds returns how many rounds make up b.N messages.
func Rounds(b *testing.B) int { return (b.N + RoundSize - 1) / RoundSize }

// ReportRounds takes each round's nanoseconds per message. It reports their
// median as ns/msg, their mean as ns/op, and two percentiles.
func ReportRounds(b *testing.B, rounds []float64) {
	slices.Sort(rounds)
	var sum float64
	for _, round := range rounds {
		sum += round
	}
	b.ReportMetric(rounds[len(rounds)/2], "ns/msg")
	b.ReportMetric(sum/float64(len(rounds)), "ns/op")
	b.ReportMetric(rounds[len(rounds)*99/100], "p99-ns")
	b.ReportMetric(rounds[len(rounds)*999/1000], "p99.9-ns")
}

// Benchmark measures a program that takes a size and the number of
// rounds, and prints each round's nanoseconds per message.
func (o Oracle) Benchmark(b *testing.B, program string, size int) {
	var rounds []float64
	for text := range strings.FieldsSeq(o.Run(b, "quiet", program, strconv.Itoa(size), strconv.Itoa(Rounds(b)))) {
		round, err := strconv.ParseFloat(text, 64)
		if err != nil {
			b.Fatal(err)
		}
		rounds = append(rounds, round)
	}
	if len(rounds) != Rounds(b) {
		b.Fatalf("%s timed %d rounds of %d", program, len(rounds), Rounds(b))
	}
	ReportRounds(b, rounds)
}
