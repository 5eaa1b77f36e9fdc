package rpc_test

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	utf "golang.org/x/text/encoding/unicode"

	"github.com/goverbs/goverbs/rpc"
)

const storageFile = "testdata/storage.json"

func storageText(tb testing.TB) string {
	text, err := os.ReadFile(storageFile)
	if err != nil {
		tb.Fatal(err)
	}
	return string(text)
}

// storageSettings are those of storageFile.
func storageSettings() rpc.Config {
	client := rpc.EndpointConfig{
		PollBatchSize: 8, MetadataPoolCapacity: 16384, MetadataBlockSize: 1024, DataPoolCapacity: 16384, DataBlockSize: 8192,
		Receives: 512, Timeout: rpc.Duration(time.Second),
	}
	server := client
	server.PollBatchSize = 32
	return rpc.Config{
		Client: rpc.ClientConfig{EndpointConfig: client, MaxCalls: 1024},
		Server: rpc.ServerConfig{EndpointConfig: server, ListenBacklog: 1024},
		RDMA: rpc.RDMAConfig{
			ResolveTimeout: rpc.Duration(2 * time.Millisecond), CMEventTimeout: rpc.Duration(time.Second),
			MaxSendWR: 4096, MaxSendSGE: 128, MaxRecvWR: 8192, MaxRecvSGE: 128, MaxInlineData: new(16), CQEntries: 1024,
		},
	}
}

func wantSettings(t *testing.T, text string, want rpc.Config) {
	t.Helper()
	got, err := rpc.ParseConfig([]byte(text))
	if diff := cmp.Diff(want, got, cmpopts.IgnoreFields(got, "Logger")); err != nil || diff != "" {
		t.Errorf("error %v, and settings (-want +got):\n%s", err, diff)
	}
}

func TestConfigAsPeopleSaveIt(t *testing.T) {
	clean := storageText(t)
	utf16 := func(order utf.Endianness) string {
		text, err := utf.UTF16(order, utf.UseBOM).NewEncoder().String(clean)
		if err != nil {
			t.Fatal(err)
		}
		return text
	}
	for name, text := range map[string]string{
		"clean":            clean,
		"CRLF":             strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":               strings.ReplaceAll(clean, "\n", "\r"),
		"byte-order mark":  "\uFEFF" + clean,
		"UTF-16LE":         utf16(utf.LittleEndian),
		"UTF-16BE":         utf16(utf.BigEndian),
		"GBK in a comment": "// \xc5\xe4\xd6\xc3\n" + clean,
		"comments":         "/* {[\" */" + strings.ReplaceAll(clean, ",\n", ", // \"{\n\n") + "// no line end",
		"trailing commas":  strings.NewReplacer("false\n", "false,\n", "}\n    }", "},\n    },").Replace(clean),
		"letter case":      strings.NewReplacer("msg", "MSG", "client", "Client", "max_", "Max_").Replace(clean),
		"floats":           strings.NewReplacer("1000000", "1e6", "1024", "1024.0").Replace(clean),
		"other keys":       strings.Replace(clean, "{", `{"url": "a://b/*", "client": 1, "x": {"msg": [null]}, "x": 1e999,`, 1),
	} {
		t.Run(name, func(t *testing.T) { wantSettings(t, text, storageSettings()) })
	}
}

func TestConfigZeroWhereItMeansNone(t *testing.T) {
	wantSettings(t, `{"msg": {}}`, rpc.Config{})
	wantSettings(t, `{"msg": {"rdma": {"max_inline_data": 0, "connect_max_retry": 0, "rdma_gid_index": 0, "spin_us": 0}}}`,
		rpc.Config{RDMA: rpc.RDMAConfig{MaxInlineData: new(0), ConnectRetries: new(0), GIDIndex: new(0), Spin: rpc.Duration(-time.Microsecond)}})
}

// wantRoundTrip checks that the settings in effect, as rpctool prints them, mean the same as cfg.
func wantRoundTrip(t *testing.T, cfg rpc.Config) {
	t.Helper()
	text, err := json.Marshal(map[string]rpc.Config{"msg": cfg.WithDefaults()})
	if err != nil {
		t.Fatal(err)
	}
	wantSettings(t, string(text), cfg.WithDefaults())
}

func TestConfigSurvivesItsJSONForm(t *testing.T) {
	wantRoundTrip(t, rpc.Config{})
	cfg := storageSettings()
	cfg.RDMA.Device, cfg.RDMA.Port = "mlx5_0", 2
	cfg.RDMA.GIDIndex, cfg.RDMA.SignalAll = new(3), true
	cfg.RDMA.ConnectRetries, cfg.RDMA.ConnectRetryInterval = new(9), rpc.Duration(time.Second)
	wantRoundTrip(t, cfg)
}

func TestConfigErrors(t *testing.T) {
	in := func(section, members string) string { return "{\"msg\": {\"" + section + "\": {\n" + members + "}}}" }
	for text, want := range map[string]string{
		" \r\n":                          "the file is empty",
		"[]":                             "line 1: the file holds an array",
		"{\n\"msg\": {}\n\"x\": 1}":      "line 3, column 1",
		"{\"msg\": {":                    "unexpected EOF",
		`{"client": {}}`:                 "client, server and rdma belong inside it",
		"{\n\"mgs\": {}}":                `line 2: the file has no top-level key "msg"; is "mgs" a misspelling`,
		`{"msg": null}`:                  "line 1: msg is null; it must be an object",
		"{\"msg\": {},\r\"MSG\": {}}":    "line 2: msg is given twice, first on line 1",
		`{"msg": {"clinet": {}}}`:        "msg.clinet is unknown; the nearest key is client",
		`{"msg": {"rdma": [1]}}`:         "msg.rdma is an array; it must be an object",
		`{"msg": {"max_send_wr": 8}}`:    "it belongs at msg.rdma.max_send_wr",
		strings.Repeat("[", 1<<20):       "nested deeper than the limit of 1000",
		strings.Repeat(" ", 4<<20) + "1": "larger than the limit of 4 MiB",

		in("client", `"rpc_timout_us": 1`):       "line 2: msg.client.rpc_timout_us is unknown; the nearest key is rpc_timeout_us",
		in("client", `"rpc_timeout_ms": 1`):      "the nearest key is rpc_timeout_us",
		in("server", `"backlog": 1`):             "the nearest key is listen_backlog",
		in("client", `"listen_backlog": 1`):      "is in the wrong place; it belongs at msg.server.listen_backlog",
		in("client", `"\u001b[2J": 1`):           `msg.client."\x1b[2J" is unknown`,
		in("client", `"rpc_timeout_us": "1s"`):   `is the string "1s"; it must be a whole number of microseconds`,
		in("client", `"rpc_timeout_us": 0`):      "is 0; it must be positive, or left out for the default of 30000000",
		in("client", `"rpc_timeout_us": 1e18`):   "far out of range",
		in("client", `"rpc_batch_size": 1.5`):    "is 1.5; it must be a whole number",
		in("client", `"rpc_batch_size": null`):   "is null; it must be a whole number",
		in("client", `"rpc_batch_size": -1`):     "line 2: msg.client.rpc_batch_size is -1; it must be from 1 to",
		in("client", `"source_address": "here"`): "it must be an IP address",
		in("rdma", `"qp_sig_all": 1`):            "it must be true or false",
		in("rdma", `"rdma_device_name": 0`):      "it must be a string",

		in("rdma", "\"max_send_wr\": 64,\n\"MAX_SEND_WR\": 64"): "line 3: msg.rdma.max_send_wr is given twice, first on line 2",
		in("rdma", strings.Repeat(`"x": 1,`, 100_000)):          "the rest of the block was not checked",
	} {
		if _, err := rpc.ParseConfig([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.80q gave %v; want %q", text, err, want)
		}
	}
}

func TestLoadConfigNamesTheFileInEveryProblem(t *testing.T) {
	path := filepath.Join(t.TempDir(), "app.json")
	if _, err := rpc.LoadConfig(path); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file gave %v", err)
	}
	text := strings.NewReplacer(`size": 8,`, `size": -8,`, "qp_sig_all", "qp_sigall").Replace(storageText(t))
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	_, err := rpc.LoadConfig(path)
	first, ok := errors.AsType[*rpc.ConfigError](err)
	if !ok || first.Key != "client.poll_cq_batch_size" {
		t.Fatalf("got %v", err)
	}
	want := path + ": line 5: " + first.Error() + "\n" + path + ": line 35: msg.rdma.qp_sigall is unknown; the nearest key is qp_sig_all"
	if err.Error() != want {
		t.Errorf("got:\n%v\nwant:\n%s", err, want)
	}
}

func FuzzParseConfig(f *testing.F) {
	f.Add(storageText(f))
	f.Add(`/**/{"MSG": {"rdma": {"spin_us": 0, "rdma_device_name": "\u0000", "rdma_gid_index": 1e1,}}} //`)
	f.Add(`{"msg": {"client": {"source_address": "\u001b", "\"": [{}]}}}`)
	f.Fuzz(func(t *testing.T, text string) {
		cfg, err := rpc.ParseConfig([]byte(text))
		if err != nil {
			if strings.ContainsFunc(err.Error(), func(r rune) bool { return r != '\n' && unicode.IsControl(r) }) {
				t.Errorf("the error has a control character: %q", err)
			}
			return
		}
		if err := cfg.Validate(); err != nil {
			t.Error(err)
		}
		wantRoundTrip(t, cfg)
	})
}
