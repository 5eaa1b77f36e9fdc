package uverbs

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

const sysfsDevices = "/sys/class/infiniband"

// locate returns the PCI address and NUMA node of the device whose sysfs folder
// is given. They are those of the nearest PCI function above it, since a
// sub-function of a card has none of its own.
func locate(folder string) (pciAddress string, numaNode int) {
	folder, err := filepath.EvalSymlinks(folder)
	if err != nil {
		return "", -1
	}
	for ; folder != "/"; folder = filepath.Dir(folder) {
		if bus, _ := os.Readlink(filepath.Join(folder, "subsystem")); filepath.Base(bus) == "pci" {
			return filepath.Base(folder), numaNodeOf(folder)
		}
	}
	return "", -1
}

func numaNodeOf(pciFolder string) int {
	text, _ := os.ReadFile(filepath.Join(pciFolder, "numa_node")) // a kernel without NUMA has no such file
	node, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return -1
	}
	return node
}
