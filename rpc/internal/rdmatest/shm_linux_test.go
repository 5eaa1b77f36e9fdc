package rdmatest

// These need no RDMA, but the guest's root and its other user.

import (
	"errors"
	"os"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/testenv"
)

func TestShmAdmitsOthersOnlyWhenAsked(t *testing.T) {
	everybody := suite.Both(rpc.EndpointConfig{ShmAccess: "all"})
	stranger := func(url string) testenv.Result {
		command := job{URL: url, Size: 100_000}.command(t, clientRole)
		command.NonRoot = true
		return testenv.Start(t, command).Wait()
	}
	refused := stranger(routed.ServeAt(t, "shm://private", rpc.Config{}).URL)
	check.Says(t, errors.New(refused.Stderr), "does not admit this user", "shm_access")
	if r := stranger(routed.ServeAt(t, "shm://public", everybody).URL); r.Status != 0 {
		t.Errorf("another user was not admitted: %s", r.Stderr)
	}

	command := job{URL: "shm://theirs"}.command(t, serverRole)
	command.NonRoot = true
	server, url := startServer(t, command)
	_, err := routed.TryDial(t, url, rpc.Config{})
	check.Is(t, err, os.ErrPermission, "shm_access")
	suite.Echo(t, routed.Dial(t, url, everybody), 100_000)
	stop(t, server)
}

func TestShmCrossesNetworkNamespaces(t *testing.T) {
	command := job{URL: routed.ServeAt(t, "shm://contained", rpc.Config{}).URL, Size: 100_000}.command(t, clientRole)
	command.Namespace = testenv.NewNamespace(t)
	if r := testenv.Start(t, command).Wait(); r.Status != 0 {
		t.Errorf("the client failed: %s", r.Stderr)
	}
}
