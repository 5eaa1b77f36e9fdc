package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// tool describes a run of the static rpctool binary, for testenv.Start or
// testenv.Run.
func tool(t testing.TB, args ...string) testenv.Command {
	t.Helper()
	return testenv.Command{Path: testenv.Build(t, "."), Args: args}
}

// runTool runs rpctool, which must succeed.
func runTool(t testing.TB, args ...string) testenv.Result {
	t.Helper()
	return testenv.Run(t, tool(t, args...))
}

// startServer starts rpctool and waits for its "listening on" line, whose
// address it returns.
func startServer(t testing.TB, args ...string) (server *testenv.Process, address string) {
	t.Helper()
	server = testenv.Start(t, tool(t, args...))
	return server, server.WaitFor("listening on ")
}

// wantFailure runs rpctool, which must end with status and print text to
// standard error.
func wantFailure(t testing.TB, status int, text string, args ...string) {
	t.Helper()
	if r := testenv.Start(t, tool(t, args...)).Wait(); r.Status != status || !strings.Contains(r.Stderr, text) {
		t.Errorf("rpctool %q ended with status %d; want %d and %q", args, r.Status, status, text)
	}
}

// decode parses the output of --json.
func decode[T any](t testing.TB, output string) T {
	t.Helper()
	var result T
	if err := json.Unmarshal([]byte(output), &result); err != nil {
		t.Fatalf("%v in:\n%s", err, output)
	}
	return result
}

func TestWrongUsageExitsWith2(t *testing.T) {
	wantFailure(t, 2, "a command is missing")
	wantFailure(t, 2, "did you mean version?", "versoin")
	wantFailure(t, 2, "Usage: rpctool call URL METHOD", "call", "tcp://localhost:1")
	wantFailure(t, 2, "did you mean doctor?", "help", "docter")
	wantFailure(t, 2, `unknown flag: --\x1b`, "version", "--\x1b")
}

func TestVersion(t *testing.T) {
	v := decode[map[string]string](t, runTool(t, "version", "--json").Stdout)
	if v["version"] == "" || !strings.HasPrefix(v["platform"], "linux/") {
		t.Errorf("got %v", v)
	}
}

func TestCompletion(t *testing.T) {
	if script := runTool(t, "completion", "bash").Stdout; !strings.Contains(script, "__start_rpctool") {
		t.Errorf("the script is:\n%s", script)
	}
	a, _ := testenv.Devices()
	// The number after the colon tells the shell whether to offer files: 0 does.
	for words, want := range map[string]string{
		"vers": "version\t", "call URL ": "echo\n", "selftest -d ": a.Name + "\n", "rxe add x ": a.Netdev + "\n",
		"ring send --mode ": "udp\n:4", "ring fromdisk a ": ":0", "serve --config ": ":0", "bench --size ": ":4",
	} {
		if offers := runTool(t, strings.Split("__complete "+words, " ")...).Stdout; !strings.Contains(offers, want) {
			t.Errorf("the offers after %q are:\n%s", words, offers)
		}
	}
}

func TestEveryCommandHasHelp(t *testing.T) {
	var visit func(cmd *cobra.Command)
	visit = func(cmd *cobra.Command) {
		if cmd.Name() == "completion" { // cobra's own
			return
		}
		if cmd.Short == "" || !cmd.HasSubCommands() && !strings.Contains(cmd.Example, cmd.CommandPath()) {
			t.Errorf("%s lacks a summary or an example", cmd.CommandPath())
		}
		for _, sub := range cmd.Commands() {
			visit(sub)
		}
	}
	visit(newRootCommand())
}

// Every command is on rpctool's page, and every example, there, on other pages
// and in the help, has only commands and flags that exist.
func TestDocsAndExamplesAgreeWithTheCommands(t *testing.T) {
	reference, err := os.ReadFile("../../docs/reference/rpctool.md")
	if err != nil {
		t.Fatal(err)
	}
	var examples strings.Builder
	pages, _ := filepath.Glob("../../docs/*/*.md")
	for _, page := range append(pages, "../../README.md") {
		text, err := os.ReadFile(page)
		if err != nil {
			t.Fatal(err)
		}
		for _, block := range regexp.MustCompile("(?s)```sh\n.*?```").FindAll(text, -1) {
			examples.Write(block)
		}
	}
	root := newRootCommand()
	root.InitDefaultCompletionCmd()
	for queue := root.Commands(); len(queue) > 0; queue = queue[1:] {
		cmd := queue[0]
		if cmd.Name() == "completion" {
			continue
		}
		queue = append(slices.Clip(queue), cmd.Commands()...)
		examples.WriteString("\n" + cmd.Example + "\n")
		if name := strings.TrimPrefix(cmd.CommandPath(), "rpctool "); !strings.Contains(string(reference), "`"+name) {
			t.Errorf("docs/reference/rpctool.md lacks %s", name)
		}
	}
	shellWord := regexp.MustCompile(`"[^"]*"|\S+`)
	for _, example := range regexp.MustCompile(`(?m)^ *rpctool ([^#<>|&\n]*)`).FindAllStringSubmatch(examples.String(), -1) {
		cmd, words, err := root.Find(shellWord.FindAllString(example[1], -1))
		if err == nil {
			err = cmd.ParseFlags(words)
		}
		if err == nil {
			err = cmd.ValidateArgs(cmd.Flags().Args())
		}
		if err != nil || cmd.HasSubCommands() {
			t.Errorf("%s is no whole command: %v", example[0], err)
		}
	}
}
