package ifc

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

// headerDir finds the mlx5 headers of Linux 6.12, which make setup installs on Debian 12.
func headerDir(t *testing.T) string {
	dirs := check.Must(filepath.Glob("/usr/src/linux-headers-6.12*/include/linux/mlx5"))
	if len(dirs) > 0 {
		return dirs[0]
	}
	if version, _ := os.ReadFile("/etc/debian_version"); !strings.HasPrefix(string(version), "12.") {
		t.Skip("this machine doesn't have Debian's headers of Linux 6.12")
	}
	t.Fatal("the headers of Linux 6.12 are missing: run make setup")
	return ""
}

// The headers need a configured kernel, so the test takes only their structures
// and constants, behind this.
const prelude = `#include <stddef.h>
#include <linux/types.h>
typedef __u8 u8; typedef __u16 u16; typedef __u32 u32; typedef __u64 u64;
#define __packed __attribute__((packed))
#define struct_group(name, ...) struct { __VA_ARGS__ }
#define DECLARE_FLEX_ARRAY(type, name) type name[0]
#define BIT(n) (1ull << (n))
`

var (
	comment    = regexp.MustCompile(`(?s)/\*.*?\*/`)
	enumerator = regexp.MustCompile(`(?m)^\s*(MLX5_\w+)\s*=\s*([^,\n]+)`)
	definition = regexp.MustCompile(`(?ms)^(?:struct|union) (\w+) \{.*?^\}[^;]*;`)
	nested     = regexp.MustCompile(`(?:struct|union)\s+(\w+),?\s+\w`)
)

func TestLayoutsAreTheKernels(t *testing.T) {
	var headers string
	for _, name := range []string{"mlx5_ifc.h", "mlx5_ifc_fpga.h", "device.h", "qp.h", "cq.h", "driver.h"} {
		headers += comment.ReplaceAllString(string(check.Must(os.ReadFile(filepath.Join(headerDir(t), name)))), "")
	}
	var program strings.Builder
	program.WriteString(prelude)
	for _, match := range enumerator.FindAllStringSubmatch(headers, -1) {
		fmt.Fprintf(&program, "#define %s (%s)\n", match[1], match[2])
	}
	unwritten := map[string]string{}
	for _, match := range definition.FindAllStringSubmatch(headers, -1) {
		unwritten[match[1]] = match[0]
	}
	var define func(name string)
	define = func(name string) {
		text := unwritten[name]
		delete(unwritten, name)
		for _, match := range nested.FindAllStringSubmatch(text, -1) {
			define(match[1])
		}
		fmt.Fprintln(&program, strings.ReplaceAll(text, "[]", "[0]"))
	}
	for _, s := range sources {
		define(s.structure)
		unit := 8
		if strings.HasSuffix(s.structure, "_bits") {
			unit = 1
		}
		fmt.Fprintf(&program, "_Static_assert(offsetof(struct %[1]s, %[2]s) == %[3]d && sizeof(((struct %[1]s *)0)->%[2]s) == %[4]d, \"%[1]s.%[2]s\");\n",
			s.structure, s.member, s.field.offset/unit, s.field.width/unit)
	}
	for name, value := range constants {
		fmt.Fprintf(&program, "_Static_assert(%[1]s == %[2]dull, \"%[1]s\");\n", name, value)
	}
	gcc := exec.CommandContext(t.Context(), "gcc", "-w", "-fsyntax-only", "-xc", "-")
	gcc.Stdin = strings.NewReader(program.String())
	if out, err := gcc.CombinedOutput(); err != nil {
		t.Errorf("gcc: %v\n%s", err, out)
	}
}

func TestSetChangesOnlyItsOwnBits(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, s := range sources {
		f := s.field
		if f.width > 64 {
			continue
		}
		value := random.Uint64()
		got := make([]byte, (f.offset+f.width)/8+2)
		for i := range got {
			got[i] = byte(random.Uint32())
		}
		want := slices.Clone(got)
		for i := range f.width {
			at := f.offset + f.width - 1 - i
			want[at/8] &^= 0x80 >> (at % 8)
			want[at/8] |= byte(value>>i&1) << (7 - at%8)
		}
		f.Set(got, value)
		if !slices.Equal(got, want) || f.Get(got) != value&f.mask() {
			t.Errorf("%s.%s: %#x gives %x, want %x", s.structure, s.member, value, got, want)
		}
		f.Set(nil, value)
		if f.IsSet(nil) {
			t.Errorf("%s.%s is set in nothing", s.structure, s.member)
		}
	}
}
