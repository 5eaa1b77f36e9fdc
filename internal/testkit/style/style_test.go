package style

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

const top = "../../.."

const (
	stateInHeader = "this header changes state: give the statement a line of its own"
	manyTargets   = "3 or more assignments in one: give each a line of its own"
)

// fault says what is wrong with node, or returns "".
func fault(node ast.Node) string {
	var header ast.Stmt
	switch node := node.(type) {
	case *ast.IfStmt:
		header = node.Init
	case *ast.SwitchStmt:
		header = node.Init
	case *ast.TypeSwitchStmt:
		header = node.Init
	case *ast.AssignStmt:
		if len(node.Rhs) >= 3 {
			return manyTargets
		}
	}
	if header != nil && changesState(header) {
		return stateInHeader
	}
	return ""
}

// changesState is false for a declaration, and for the results of one call
// that end in err or ok, as in "if n, err = f(); err != nil".
func changesState(header ast.Stmt) bool {
	assignment, ok := header.(*ast.AssignStmt)
	if !ok {
		return true
	}
	if assignment.Tok == token.DEFINE {
		return false
	}
	last, ok := assignment.Lhs[len(assignment.Lhs)-1].(*ast.Ident)
	return !ok || len(assignment.Rhs) > 1 || last.Name != "err" && last.Name != "ok"
}

func TestOneStepALine(t *testing.T) {
	files := token.NewFileSet()
	parsed := 0
	err := fs.WalkDir(os.DirFS(top), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() && path != "." && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		}
		if filepath.Ext(path) != ".go" {
			return nil
		}
		source, err := os.ReadFile(filepath.Join(top, path))
		if err != nil {
			return err
		}
		file, err := parser.ParseFile(files, path, source, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		parsed++
		for node := range ast.Preorder(file) {
			if text := fault(node); text != "" {
				t.Errorf("%s: %s", files.Position(node.Pos()), text)
			}
		}
		return nil
	})
	check.OK(t, err)
	if parsed == 0 {
		t.Fatal("found no Go files")
	}
}

func TestFaultsAreRecognized(t *testing.T) {
	for statement, want := range map[string]string{
		"if n++; n > 1 {}":                  stateInHeader,
		"if flush(); done {}":               stateInHeader,
		"if c.due = false; next != 0 {}":    stateInHeader,
		"if n, err = 1, f(); err != nil {}": stateInHeader,
		"switch n += 2; n {}":               stateInHeader,
		"switch f(); v.(type) {}":           stateInHeader,
		"a, b, c = 1, 2, 3":                 manyTargets,
		"a, b, c := 1, 2, 3":                manyTargets,
		"a, b = b, a":                       "",
		"a, b, c := f()":                    "",
		"if n := f(); n > 1 {}":             "",
		"if n, err = f(); err != nil {}":    "",
		"if v, ok = m[k]; ok {}":            "",
	} {
		function := check.Must(parser.ParseExpr("func() { " + statement + " }")).(*ast.FuncLit)
		if got := fault(function.Body.List[0]); got != want {
			t.Errorf("%s: got %q, want %q", statement, got, want)
		}
	}
}

func TestInternalHasOnlyTheLayers(t *testing.T) {
	layers := []string{"fabric", "kernel", "provider", "sim", "testkit", "tool", "wait"}
	var names []string
	for _, entry := range check.Must(os.ReadDir(filepath.Join(top, "internal"))) {
		names = append(names, entry.Name())
	}
	if !slices.Equal(names, layers) {
		t.Errorf("internal/ holds %v, want only the layers %v", names, layers)
	}
}
