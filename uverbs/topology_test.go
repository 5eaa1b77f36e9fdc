package uverbs

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

func TestLocateFindsTheNearestPCIFunction(t *testing.T) {
	root := t.TempDir()
	add := func(folder, bus, node string) {
		folder = filepath.Join(root, folder)
		check.OK(t, os.MkdirAll(folder, 0o700))
		check.OK(t, os.Symlink("../bus/"+bus, filepath.Join(folder, "subsystem")))
		if node != "" {
			check.OK(t, os.WriteFile(filepath.Join(folder, "numa_node"), []byte(node+"\n"), 0o600))
		}
	}
	add("0000:3a:00.0", "pci", "0")
	add("0000:3a:00.0/0000:3b:00.1", "pci", "1")
	add("0000:3a:00.0/0000:3b:00.1/mlx5_core.sf.2", "auxiliary", "")
	add("0000:00:04.0", "pci", "")
	for folder, want := range map[string]Device{
		"0000:3a:00.0/0000:3b:00.1/infiniband/mlx5_1":                {PCIAddress: "0000:3b:00.1", NUMANode: 1},
		"0000:3a:00.0/0000:3b:00.1/mlx5_core.sf.2/infiniband/mlx5_2": {PCIAddress: "0000:3b:00.1", NUMANode: 1},
		"0000:00:04.0/infiniband/mlx5_0":                             {PCIAddress: "0000:00:04.0", NUMANode: -1},
		"virtual/infiniband/rxe0":                                    {NUMANode: -1},
	} {
		add(folder, "infiniband", "")
		link := filepath.Join(root, filepath.Base(folder))
		check.OK(t, os.Symlink(folder, link))
		if address, node := locate(link); address != want.PCIAddress || node != want.NUMANode {
			t.Errorf("%s is at %q, on node %d", folder, address, node)
		}
	}
}
