package apirecord

import (
	"errors"
	"flag"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "record additions to the API")

const (
	module = "github.com/goverbs/goverbs/"
	folder = "../../../api"
)

// publicPackages returns the packages that other modules can import.
func publicPackages(t *testing.T) []*types.Package {
	t.Helper()
	list := exec.CommandContext(t.Context(), "go", "list", "-export", "-f", "{{.Name}} {{.ImportPath}} {{len .GoFiles}} {{.Export}}", module+"...")
	list.Stderr = os.Stderr
	out, err := list.Output()
	if err != nil {
		t.Fatal(err)
	}
	var packages []*types.Package
	for line := range strings.Lines(string(out)) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), " ", 4)
		name, path := fields[0], fields[1]
		files, export := fields[2], fields[3]
		if name == "main" || files == "0" || strings.Contains(path+"/", "/internal/") || strings.HasPrefix(path, module+"examples/") {
			continue
		}
		pkg, err := importer.ForCompiler(token.NewFileSet(), "gc", func(string) (io.ReadCloser, error) { return os.Open(export) }).Import(path)
		if err != nil {
			t.Fatal(err)
		}
		packages = append(packages, pkg)
	}
	return packages
}

func without(lines, others []string) []string {
	return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(others, line) })
}

func TestAPIKeepsItsPromises(t *testing.T) {
	if testing.Short() {
		t.Skip("it compiles the whole module")
	}
	orphans, err := filepath.Glob(filepath.Join(folder, "*.txt"))
	if err != nil {
		t.Fatal(err)
	}
	for _, pkg := range publicPackages(t) {
		now := describe(pkg)
		if len(now) == 0 {
			continue
		}
		file := filepath.Join(folder, strings.ReplaceAll(strings.TrimPrefix(pkg.Path(), module), "/", "-")+".txt")
		orphans = without(orphans, []string{file})
		text, err := os.ReadFile(file)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			t.Fatal(err)
		}
		recorded := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
		broken, added := without(recorded, now), without(now, recorded)
		switch {
		case len(broken) > 0:
			t.Errorf("%s would break programs that rely on:\n%s", pkg.Path(), strings.Join(broken, "\n"))
		case *update:
			if err := os.WriteFile(file, []byte(strings.Join(now, "\n")+"\n"), 0o600); err != nil {
				t.Fatal(err)
			}
		case len(added) > 0:
			t.Errorf("%s exports more; if that is meant for good, run this test with -update:\n%s", pkg.Path(), strings.Join(added, "\n"))
		}
	}
	if len(orphans) > 0 {
		t.Errorf("the packages of %v are gone", orphans)
	}
}

func TestDescriptionSeesOnlyBreakingChanges(t *testing.T) {
	lines := func(source string) []string {
		files := token.NewFileSet()
		file, err := parser.ParseFile(files, "p.go", "package p;"+source, 0)
		if err != nil {
			t.Fatal(err)
		}
		pkg, err := new(types.Config).Check("p", files, []*ast.File{file}, nil)
		if err != nil {
			t.Fatal(err)
		}
		return describe(pkg)
	}
	for _, change := range []struct {
		before, after string
		breaks        bool
	}{
		{"func F(a int) {}", "func F(b int) {}; func G() {}", false},
		{"type T struct{ A int }", "type T struct{ A, B int }; func (T) M() {}", false},
		{"func F(int) {}", "func F(int, ...int) {}", true},
		{"type t struct{ A int }; type T struct{ t }", "type t struct{ A int }; type T struct{ x t }", true},
		{"const C = 1", "const C = 2", true},
		{"type T struct{ A int `json:\"a\"` }", "type T struct{ A int `json:\"b\"` }", true},
		{"type T struct{ A int }", "type T struct{ A int; B []int }", true},
		{"type Config struct{ A int }", "type Config struct{ A int; B []int }", false},
		{"type T int; func (T) M() {}", "type T int; func (*T) M() {}", true},
		{"type I interface{ M() }", "type I interface{ M(); N() }", true},
	} {
		if broken := without(lines(change.before), lines(change.after)); (len(broken) > 0) != change.breaks {
			t.Errorf("from %q to %q, the broken lines are %q", change.before, change.after, broken)
		}
	}
}
