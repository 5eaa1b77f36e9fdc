package release

import (
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

// A library has the compiled packages that the documentation may use.
type library struct {
	exports map[string]string // by import path
	paths   map[string]string // by package name
}

func loadLibrary(t *testing.T) library {
	t.Helper()
	lib := library{map[string]string{}, map[string]string{}}
	list := run(t, top, "go", "list", "-export", "-deps", "-f", "{{.ImportPath}} {{.Name}} {{.Export}}", "./...", "net/http", "os/signal")
	for line := range strings.Lines(list) {
		f := strings.Fields(line)
		if len(f) < 3 || f[1] == "main" {
			continue
		}
		lib.exports[f[0]] = f[2]
		public := !strings.Contains(f[0], "internal") && !strings.HasPrefix(f[0], "vendor/")
		// Of two packages with one name, ours wins, and then the shorter path.
		if old, taken := lib.paths[f[1]]; public && !strings.HasPrefix(old, module) && (!taken || strings.HasPrefix(f[0], module) || len(f[0]) < len(old)) {
			lib.paths[f[1]] = f[0]
		}
	}
	return lib
}

var (
	qualified = regexp.MustCompile(`\b([a-z][a-z0-9]*)\.[A-Z]`)
	// What a fragment may leave to the text around it.
	excused = regexp.MustCompile(`^undefined: [a-zA-Z0-9_]+$|and not used$|declared and not used|^too many return values|^missing return`)
)

// typeCheck returns the faults of a piece of Go. A whole file must be right. A
// fragment gets its imports, and may use names that it doesn't declare.
func (lib library) typeCheck(code string) (faults []string) {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "", code, 0)
	whole := regexp.MustCompile(`(?m)^package `).MatchString(code)
	if !whole {
		head := "package fragment;"
		for _, match := range qualified.FindAllStringSubmatch(code, -1) {
			p, known := lib.paths[match[1]]
			// Outside our own and the standard library, a short name is more
			// likely a variable's.
			likely := strings.HasPrefix(p, module) || !strings.Contains(p, ".") || path.Base(p) == "grpc"
			if spec := fmt.Sprintf("import %q;", p); known && likely && !strings.Contains(head, spec) {
				head += spec
			}
		}
		if file, err = parser.ParseFile(files, "", head+code, 0); err != nil {
			file, err = parser.ParseFile(files, "", head+"func _() {"+code+"\n}", 0)
		}
	}
	if err != nil {
		return []string{err.Error()}
	}
	config := types.Config{
		Importer: importer.ForCompiler(files, "gc", func(path string) (io.ReadCloser, error) { return os.Open(lib.exports[path]) }),
		Error: func(err error) {
			if e, ok := err.(types.Error); !ok || whole || !excused.MatchString(e.Msg) { //nolint:errorlint // It is never wrapped.
				faults = append(faults, err.Error())
			}
		},
	}
	_, _ = config.Check("example", files, []*ast.File{file}, nil) // The faults have it all.
	return faults
}

func pages(t *testing.T) map[string]string {
	t.Helper()
	paths, err := filepath.Glob(top + "/docs/*/*.md")
	check.OK(t, err)
	readme, err := filepath.Glob(top + "/*.md")
	check.OK(t, err)
	texts := map[string]string{}
	for _, path := range append(paths, readme...) {
		text, err := os.ReadFile(path)
		check.OK(t, err)
		texts[path] = string(text)
	}
	return texts
}

func TestCodeInDocsCompiles(t *testing.T) {
	if testing.Short() {
		t.Skip("it compiles much")
	}
	lib := loadLibrary(t)
	for _, wrong := range []string{"c, err := rpc.Dail(ctx)", "var c rpc.Client\nc.Call(ctx)", "package main\nfunc main() { _ = x }", "f(...)"} {
		if lib.typeCheck(wrong) == nil {
			t.Errorf("no fault was found in %q", wrong)
		}
	}
	blocks := 0
	for path, text := range pages(t) {
		for _, at := range regexp.MustCompile("(?ms)^ *```go\n(.*?)^ *```").FindAllStringSubmatchIndex(text, -1) {
			blocks++
			for _, fault := range lib.typeCheck(text[at[2]:at[3]]) {
				t.Errorf("%s, in the block at line %d: %s", path, 1+strings.Count(text[:at[0]], "\n"), fault)
			}
		}
	}
	if blocks == 0 {
		t.Error("found no Go in the documentation")
	}
}

func TestDocsShowTheTestedConsumer(t *testing.T) {
	code, err := os.ReadFile("testdata/consumer/echo_test.go")
	check.OK(t, err)
	if !strings.Contains(pages(t)[top+"/docs/guides/testing.md"], string(code)) {
		t.Error("the example in docs/guides/testing.md differs from testdata/consumer/echo_test.go")
	}
}

// anchors returns what links to a page's headings end in.
func anchors(text string) (all []string) {
	for _, match := range regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(text, -1) {
		words := regexp.MustCompile(`[^\pL\pN _-]`).ReplaceAllString(strings.ToLower(match[1]), "")
		all = append(all, strings.ReplaceAll(words, " ", "-"))
	}
	return all
}

func TestLinksLeadSomewhere(t *testing.T) {
	texts, linked := pages(t), map[string]bool{top + "/README.md": true}
	for page, text := range texts {
		prose := regexp.MustCompile("(?s)```.*?```|`[^`]*`").ReplaceAllString(text, "")
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(prose, -1) {
			target := page
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
				linked[target] = true
			}
			if _, err := os.Stat(target); err != nil || link[2] != "" && !slices.Contains(anchors(texts[target]), link[2]) {
				t.Errorf("%s: the link %s leads nowhere", page, link[0][1:])
			}
		}
	}
	for page := range texts {
		if !linked[page] {
			t.Errorf("nothing links to %s", page)
		}
	}
}
