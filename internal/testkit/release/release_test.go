package release

import (
	"bytes"
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

const (
	module = "github.com/goverbs/goverbs"
	top    = "../../.."
)

// run runs a command in dir, which must succeed, and returns its standard output.
func run(t *testing.T, dir string, command ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%q: %v\n%s%s", command, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// buildLikeDist lets the test's builds use what make test has compiled, also
// from another module cache.
func buildLikeDist(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("it compiles much")
	}
	t.Setenv("CGO_ENABLED", "0")
	t.Setenv("GOFLAGS", os.Getenv("GOFLAGS")+" -trimpath -modcacherw -buildvcs=false")
}

// copyOfProject returns a new folder with the project's files as they are now.
func copyOfProject(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	run(t, top, "sh", "-c", `tar -c --exclude=./.git --exclude=./bin --exclude=./dist . | tar -xC "$0"`, dir)
	return dir
}

func TestDistIsStaticAndReproducible(t *testing.T) {
	buildLikeDist(t)
	var sums [2]string
	for i := range sums {
		dir := copyOfProject(t)
		run(t, dir, "make", "dist", "VERSION=v9.9.9")
		dist := filepath.Join(dir, "dist")
		run(t, dist, "sha256sum", "--check", "SHA256SUMS")
		sums[i] = run(t, dist, "cat", "SHA256SUMS")
		for arch, machine := range map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64} {
			path := filepath.Join(dist, "rpctool-linux-"+arch)
			binary, err := elf.Open(path)
			check.OK(t, err)
			defer binary.Close()
			if binary.Machine != machine || slices.ContainsFunc(binary.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
				t.Errorf("%s is not a static binary for %v", path, machine)
			}
			emulator := "qemu-" + strings.ToLower(strings.TrimPrefix(machine.String(), "EM_"))
			if got := run(t, dist, emulator, path, "version"); !strings.HasPrefix(got, "rpctool v9.9.9") || !strings.HasSuffix(got, arch) {
				t.Errorf("%s says %q", path, got)
			}
		}
	}
	if sums[0] != sums[1] {
		t.Errorf("builds in two folders differ:\n%s\n\n%s", sums[0], sums[1])
	}
}

func TestUseFromOutside(t *testing.T) {
	buildLikeDist(t)
	repository := copyOfProject(t)
	run(t, repository, "sh", "-ec", `git init -q; git add -A
		git -c user.name=test -c user.email=test@example.com -c commit.gpgSign=false commit -qm release
		git -c tag.gpgSign=false tag v0.1.0`)

	// A module cache of its own keeps the made-up release out of the user's,
	// which serves the dependencies.
	bin := t.TempDir()
	for name, value := range map[string]string{
		"GOPROXY":    "file://" + run(t, "", "go", "env", "GOMODCACHE") + "/cache/download," + run(t, "", "go", "env", "GOPROXY"),
		"GOMODCACHE": t.TempDir(), "GOPRIVATE": module, "GOSUMDB": "off", "GOBIN": bin, "GOWORK": "off",
		"GIT_CONFIG_COUNT": "1", "GIT_ALLOW_PROTOCOL": "file",
		"GIT_CONFIG_KEY_0": "url.file://" + repository + ".insteadOf", "GIT_CONFIG_VALUE_0": "https://" + module,
	} {
		t.Setenv(name, value)
	}

	run(t, bin, "go", "install", module+"/cmd/rpctool@v0.1.0")
	if got := run(t, bin, filepath.Join(bin, "rpctool"), "version"); !strings.HasPrefix(got, "rpctool v0.1.0") {
		t.Errorf("the installed rpctool says %q", got)
	}

	consumer := t.TempDir()
	check.OK(t, os.CopyFS(consumer, os.DirFS("testdata/consumer")))
	run(t, consumer, "go", "mod", "init", "example.com/consumer")
	run(t, consumer, "go", "get", module+"/rpc@v0.1.0", module+"/testenv@v0.1.0")
	if out := run(t, consumer, "go", "test", "-v", "-vet=off"); !strings.Contains(out, "--- PASS: TestEchoUnderLoss") {
		t.Errorf("the new module's test did not pass:\n%s", out)
	}
}

func TestCoreLinksNothingHeavy(t *testing.T) {
	deps := run(t, top, "go", "list", "-deps", "./uverbs", "./rdmacm", "./rpc")
	if !strings.Contains(deps, "mdlayher/netlink") {
		t.Fatalf("these can't be the dependencies:\n%s", deps)
	}
	for _, heavy := range []string{"google.golang.org/", "spf13/", "prometheus/", "progressbar", "vishvananda/", "/testenv"} {
		if strings.Contains(deps, heavy) {
			t.Errorf("uverbs, rdmacm or rpc imports %s", heavy)
		}
	}
}

func TestRPCCompilesForMacOS(t *testing.T) {
	buildLikeDist(t)
	t.Setenv("GOOS", "darwin")
	t.Setenv("GOARCH", "arm64")
	program := filepath.Join(t.TempDir(), "program")
	run(t, top, "go", "build", "-o", program, "./internal/testkit/release/testdata/portable")
	if data, err := os.ReadFile(program); err != nil || !bytes.HasPrefix(data, []byte("\xcf\xfa\xed\xfe")) {
		t.Errorf("the program is no Mach-O file: %v", err)
	}
}
