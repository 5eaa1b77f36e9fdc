// Bench measures each layer of goverbs beside its peers, and writes the tables
// and charts of docs/reference/performance.md, and the README's figures. Run it from its
// folder, on a quiet machine.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
)

func main() {
	rounds := flag.Int("rounds", 5, "how often each contender is measured in the guest; natively, three times as often")
	only := flag.String("only", "", "run only the suites that match this `regexp`, and take the rest from the last run")
	raw := flag.String("raw", "../bin/bench", "the `folder` that keeps each suite's output")
	docs := flag.String("docs", "../docs/reference", "the `folder` of performance.md; empty to only print")
	flag.Parse()
	wanted, err := regexp.Compile(*only)
	if err != nil || *rounds < 1 || flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(wanted, *rounds, *raw, *docs); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(wanted *regexp.Regexp, rounds int, raw, docs string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := os.MkdirAll(raw, 0o750); err != nil {
		return err
	}
	// What was measured is kept even if a later suite fails.
	outputs, err := measure(ctx, slices.DeleteFunc(slices.Clone(suites), func(s suite) bool { return !wanted.MatchString(s.name) }), rounds)
	for name, output := range outputs {
		err = errors.Join(err, os.WriteFile(filepath.Join(raw, name+".txt"), output, 0o600))
	}
	if err != nil {
		return err
	}
	results := samples{}
	for _, s := range suites {
		output, err := os.ReadFile(filepath.Join(raw, s.name+".txt"))
		if errors.Is(err, fs.ErrNotExist) {
			docs = "" // the pages are written from a whole set only
		} else if err != nil {
			return err
		}
		if err := results.read(s.name, bytes.NewReader(output)); err != nil {
			return err
		}
	}
	for _, section := range sections {
		fmt.Printf("\n%s\n\n%s", section.name, section.table(results))
	}
	if docs == "" {
		return nil
	}
	for _, section := range sections {
		err = errors.Join(err, section.write(docs, results))
	}
	return err
}
