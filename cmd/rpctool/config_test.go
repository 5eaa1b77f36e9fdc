package main

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func configFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "app.json")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestConfigCheck(t *testing.T) {
	const storage = "../../rpc/testdata/storage.json"
	printed := runTool(t, "config", "check", storage, "--json").Stdout
	msg := decode[map[string]map[string]map[string]any](t, printed)["msg"]
	if msg["client"]["poll_cq_batch_size"] != 8.0 || msg["rdma"]["resolve_timeout_us"] != 2000.0 || msg["rdma"]["connect_max_retry"] != 5.0 {
		t.Errorf("a setting of the file or a default is wrong in:\n%s", printed)
	}
	table := runTool(t, "config", "check", configFile(t, printed)).Stdout
	for _, row := range []string{`client\.poll_cq_batch_size +8 +32`, `rdma\.spin_us +automatic +automatic`} {
		if !regexp.MustCompile(row).MatchString(table) {
			t.Errorf("no row is like %s in:\n%s", row, table)
		}
	}
	wantFailure(t, 1, "app.json: line 2: msg.rdma.max_snd_wr is unknown; the nearest key is max_send_wr",
		"config", "check", configFile(t, "{\"msg\": {\n\"rdma\": {\"max_snd_wr\": 8}}}"))
}

func TestServeTakesAConfigAndServesMetrics(t *testing.T) {
	file := configFile(t, `{"msg": {"server": {"max_message_size_byte": 100}}}`)
	server, url := startServer(t, "serve", "tcp://127.0.0.1:0", "--config", file, "--metrics", "127.0.0.1:0")
	wantFailure(t, 1, "max_message_size_byte allows 100", "bench", url, "--size", "101", "--duration", "1ms")

	response, err := http.Get(server.WaitFor("metrics at "))
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if page, err := io.ReadAll(response.Body); err != nil || !strings.Contains(string(page), "\ngoverbs_rpc_server_connects_total 1\n") {
		t.Errorf("got %v and:\n%s", err, page)
	}
}
