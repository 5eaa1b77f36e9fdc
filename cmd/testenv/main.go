//go:build linux

// Testenv runs a program where there are two Soft-RoCE devices: by default in a
// QEMU guest that sees this machine's files read-only.
//
//	testenv ibv_devinfo
//	testenv -card mlx5 ibv_devinfo
//	testenv -kernel 6.12 bash script.sh
//
// The settings of package testenv apply.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"

	"github.com/goverbs/goverbs/internal/sim/guest"
	"github.com/goverbs/goverbs/testenv"
)

func main() {
	var writable []string
	flag.Func("kernel", "the guest's `kernel`: 5.10, 6.1, 6.12, host or a vmlinuz-RELEASE file (default $GOVERBS_KERNEL)", func(name string) error {
		return os.Setenv("GOVERBS_KERNEL", name)
	})
	flag.Func("card", "an emulated `card` in place of Soft-RoCE: mlx5, or mlx5-nowc without write combining (default $GOVERBS_CARD)", func(name string) error {
		return os.Setenv("GOVERBS_CARD", name)
	})
	flag.Func("w", "a `folder` of the host that the program may write to; repeatable", func(dir string) error {
		writable = append(writable, dir)
		return nil
	})
	fetch := flag.Bool("fetch", false, "only put the kernel in the cache")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: testenv [flags] PROGRAM [ARG...]\n\nRuns PROGRAM as root with rxe0 (192.0.2.1) and rxe1 (192.0.2.2),\nor with -card, mlx5_0 and mlx5_1.")
		flag.PrintDefaults()
	}
	flag.Parse()
	switch {
	case *fetch:
		if err := guest.Fetch(context.Background(), guest.Config{Kernel: os.Getenv("GOVERBS_KERNEL")}); err != nil {
			fmt.Fprintln(os.Stderr, "testenv:", err)
			os.Exit(1)
		}
	case flag.NArg() == 0:
		flag.Usage()
		os.Exit(2)
	default:
		testenv.Exec(flag.Args(), writable...)
	}
}
