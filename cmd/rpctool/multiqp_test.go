package main

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/peertools"
	"github.com/goverbs/goverbs/testenv"
)

// eachMultiqpCommand calls run with the requirement's arguments, and with none.
func eachMultiqpCommand(t *testing.T, run func(t *testing.T, qps int, args []string)) {
	a, _ := testenv.Devices()
	t.Run("defaults", func(t *testing.T) { run(t, 4, nil) })
	if testing.Short() {
		return
	}
	for _, qps := range []int{1, 4, 16} {
		t.Run(strconv.Itoa(qps), func(t *testing.T) {
			run(t, qps, []string{a.Name, "18515", strconv.Itoa(a.GIDIndex(t, a.IPv4)), strconv.Itoa(qps)})
		})
	}
}

func wantMessages(t *testing.T, output string, qps int, text string) {
	t.Helper()
	if strings.Count(output, "received 4096 bytes: ") != qps || strings.Count(output, text) != qps {
		t.Errorf("want %q on %d QPs in:\n%s", text, qps, output)
	}
}

func TestMultiqpExchange(t *testing.T) {
	eachMultiqpCommand(t, func(t *testing.T, qps int, args []string) {
		server, _ := startServer(t, append([]string{"multiqp", "server"}, args...)...)
		wantMessages(t, runTool(t, append([]string{"multiqp", "client", "127.0.0.1"}, args...)...).Stdout, qps, "goverbs server")
		wantMessages(t, peertools.Output(t, server), qps, "goverbs client")
	})
}

func TestMultiqpWithTheCPrograms(t *testing.T) {
	for _, program := range []string{"rdma_server", "rdma_client"} {
		// librdmacm's examples have the same names, and never call ibv_modify_qp.
		path, err := exec.LookPath(program)
		if binary, _ := os.ReadFile(path); err != nil || !bytes.Contains(binary, []byte("ibv_modify_qp")) {
			t.Skipf("%s of RoCEv2_learn is not first on PATH", program)
		}
	}
	eachMultiqpCommand(t, func(t *testing.T, qps int, args []string) {
		server, _ := startServer(t, append([]string{"multiqp", "server"}, args...)...)
		output := testenv.Run(t, testenv.Command{Path: "rdma_client", Args: append([]string{"127.0.0.1"}, args...)}).Stdout
		wantMessages(t, peertools.Output(t, server), qps, "Hello from RDMA client!")

		server = peertools.StartServer(t, "rdma_server", args...)
		wantMessages(t, runTool(t, append([]string{"multiqp", "client", "127.0.0.1"}, args...)...).Stdout, qps, "服务端收到")
		output += peertools.Output(t, server)
		if !strings.Contains(output, "goverbs server") || !strings.Contains(output, "goverbs client") {
			t.Errorf("the C programs printed:\n%s", output)
		}
	})
}

func TestMultiqpFile(t *testing.T) {
	a, b := testenv.Devices()
	data := make([]byte, 1<<20+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	from, to := filepath.Join(t.TempDir(), "from"), filepath.Join(t.TempDir(), "to 数据")
	if err := os.WriteFile(from, data, 0o644); err != nil {
		t.Fatal(err)
	}
	server, _ := startServer(t, "multiqp", "server", "--file", to, "--json")
	output := runTool(t, "multiqp", "client", b.IPv4.String(), a.Name, "--file", from).Stdout
	if got, err := os.ReadFile(to); err != nil || !bytes.Equal(got, data) {
		t.Errorf("%d bytes arrived: %v", len(got), err)
	}
	if !strings.Contains(output, fmt.Sprint(len(data), " bytes")) || strings.Count(output, "working") != 4 {
		t.Errorf("the client printed:\n%s", output)
	}
	if r := decode[transferReport](t, peertools.Output(t, server)); r.Bytes != int64(len(data)) || r.Device != b.Name || len(r.QPs) != 4 || r.QPs[0].Error != "" {
		t.Errorf("the server reported %+v", r)
	}
}

func TestMultiqpWrongInput(t *testing.T) {
	if testing.Short() {
		t.Skip("starts many processes")
	}
	wantFailure(t, 2, `NUM_QP is "0"; it must be from 1 to 16`, "multiqp", "server", "auto", "18515", "1", "0")
	wantFailure(t, 2, `NUM_QP is "17"`, "multiqp", "client", "localhost", "auto", "18515", "auto", "17")
	server, _ := startServer(t, "multiqp", "server")
	wantFailure(t, 1, "the peer has 4 QPs, and this end 2", "multiqp", "client", "localhost", "auto", "18515", "auto", "2")
	if r := server.Wait(); r.Status != 1 || !strings.Contains(r.Stderr, "the peer has 2 QPs, and this end 4") {
		t.Errorf("the server gave %+v", r)
	}
}
