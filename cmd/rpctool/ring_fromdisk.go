package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

func newRingFromDiskCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "fromdisk FILE...",
		Short: "Write .dada files to a ring, as dada_diskdb does",
		Long: `Write .dada files to a ring, with all their data and their gaps. Files that follow
one another by OBS_OFFSET, under the same keys and values, become one observation.`,
		Example: "  rpctool ring fromdisk -k dada /data/*.dada",
		Args:    cobra.MinimumNArgs(1),
	}
	key := keyFlag(cmd)
	// Released command lines have this flag.
	cmd.Flags().Bool("whole-files", true, "")
	cmd.Flag("whole-files").Deprecated = "files are always sent whole"
	cmd.Flag("whole-files").Hidden = true
	cmd.RunE = func(cmd *cobra.Command, files []string) error {
		return withRing(*key, func(ring *ringbuf.Ring) error {
			noteWaitForLock(ring, true)
			var bar *cli.Progress
			err := dada.LoadFiles(cmd.Context(), ring, files, dada.LoadConfig{Progress: func(sent, total int64) {
				if bar == nil {
					bar = cli.ByteProgress(os.Stderr, "loading", total)
				}
				bar.Set(sent)
			}})
			if bar != nil {
				bar.Done()
			}
			return err
		})
	}
	return cmd
}
