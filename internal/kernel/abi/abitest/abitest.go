// Package abitest holds Go structs and constants against the system's C
// headers. It needs gcc, and fails the test without it.
package abitest

import (
	"debug/dwarf"
	"debug/elf"
	"fmt"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

// Structs checks each Go type against the C type that is its key, such as
// "struct ib_uverbs_wc". The sizes must be equal, and each named Go field must
// have the size and offset of the C field of that name, ignoring case and
// underscores. A tag `c:"name"` gives another name.
func Structs(t *testing.T, headers []string, types map[string]reflect.Type) {
	t.Helper()
	var source strings.Builder
	names := map[string]string{}
	for name := range types {
		variable := fmt.Sprintf("probe%d", len(names))
		names[variable] = name
		fmt.Fprintf(&source, "%s %s;\n", name, variable)
	}
	found := variableTypes(t, compile(t, headers, source.String()))
	for variable, name := range names {
		cType, ok := underlying(found[variable]).(*dwarf.StructType)
		if !ok {
			t.Errorf("%s is not a struct", name)
			continue
		}
		compare(t, name, cType, types[name])
	}
}

// Constants checks each value against the C expression that is its key.
func Constants(t *testing.T, headers []string, values map[string]uint64) {
	t.Helper()
	var source strings.Builder
	for name, value := range values {
		fmt.Fprintf(&source, "_Static_assert((%s) == %dULL, \"Go has %d\");\n", name, value, value)
	}
	compile(t, headers, source.String())
}

func compile(t *testing.T, headers []string, body string) string {
	t.Helper()
	var source strings.Builder
	for _, header := range headers {
		fmt.Fprintf(&source, "#include <%s>\n", header)
	}
	object := filepath.Join(t.TempDir(), "probe.o")
	gcc := exec.CommandContext(t.Context(), "gcc", "-g", "-c", "-xc", "-o", object, "-")
	gcc.Stdin = strings.NewReader(source.String() + body)
	if out, err := gcc.CombinedOutput(); err != nil {
		t.Fatalf("gcc (with linux-libc-dev, libibverbs-dev and librdmacm-dev): %v\n%s", err, out)
	}
	return object
}

func variableTypes(t *testing.T, object string) map[string]dwarf.Type {
	t.Helper()
	file, err := elf.Open(object)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = file.Close() }()
	data, err := file.DWARF()
	if err != nil {
		t.Fatal(err)
	}
	types := map[string]dwarf.Type{}
	for reader := data.Reader(); ; {
		entry, err := reader.Next()
		if err != nil {
			t.Fatal(err)
		}
		if entry == nil {
			return types
		}
		name, _ := entry.Val(dwarf.AttrName).(string)
		if offset, ok := entry.Val(dwarf.AttrType).(dwarf.Offset); ok && entry.Tag == dwarf.TagVariable {
			if types[name], err = data.Type(offset); err != nil {
				t.Fatal(err)
			}
		}
	}
}

func underlying(t dwarf.Type) dwarf.Type {
	for {
		named, ok := t.(*dwarf.TypedefType)
		if !ok {
			return t
		}
		t = named.Type
	}
}

type extent struct{ offset, size int64 }

func fold(name string) string { return strings.ToLower(strings.ReplaceAll(name, "_", "")) }

// collect adds the fields of s to into, with those of its anonymous members.
func collect(s *dwarf.StructType, base int64, into map[string]extent) {
	for _, field := range s.Field {
		if inner, ok := underlying(field.Type).(*dwarf.StructType); ok && field.Name == "" {
			collect(inner, base+field.ByteOffset, into)
			continue
		}
		into[fold(field.Name)] = extent{base + field.ByteOffset, field.Type.Size()}
	}
}

func compare(t *testing.T, name string, cType *dwarf.StructType, goType reflect.Type) {
	t.Helper()
	if int64(goType.Size()) != cType.Size() {
		t.Errorf("%s has %d bytes, but %s has %d", goType, goType.Size(), name, cType.Size())
	}
	cFields := map[string]extent{}
	collect(cType, 0, cFields)
	for field := range goType.Fields() {
		if field.Name == "_" {
			continue
		}
		cName, tagged := field.Tag.Lookup("c")
		if !tagged {
			cName = field.Name
		}
		got := extent{int64(field.Offset), int64(field.Type.Size())}
		if want, ok := cFields[fold(cName)]; !ok {
			t.Errorf("%s has no field like %s.%s", name, goType, field.Name)
		} else if got != want {
			t.Errorf("%s.%s has %+v, but in %s it has %+v", goType, field.Name, got, name, want)
		}
	}
}
