package multiqp

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func TestTrafficClassOnTheWire(t *testing.T) {
	a, b := testenv.Devices()
	for _, test := range []struct{ client, server, wantFromServer uint8 }{{104, 0, 104}, {104, 40, 40}} {
		t.Run(fmt.Sprint(test), func(t *testing.T) {
			capture := testenv.CapturePackets(t)
			client, server := connect(t, Config{QPs: 1, TOS: test.client, ServiceLevel: 3}, Config{QPs: 1, TOS: test.server})
			check.OK(t, moveTo(client, 0, uverbs.StateError)) // a rebuilt QP keeps the class
			mustMove(t, client, server, &stream{size: 10_000})
			mustMove(t, server, client, &stream{size: 10_000})
			want := map[netip.Addr]uint8{a.IPv4: test.client, b.IPv4: test.wantFromServer}
			seen := map[netip.Addr]uint8{}
			for _, p := range capture.Packets() {
				if p.TOS != want[p.Source] {
					t.Fatalf("%+v should have TOS %d", p, want[p.Source])
				}
				seen[p.Source] = p.TOS
			}
			if stats := server.Stats(); !maps.Equal(seen, want) || stats.TOS != test.wantFromServer || stats.ServiceLevel != 3 {
				t.Errorf("the wire carried %v, and the server has %+v", seen, stats)
			}
		})
	}
}

func TestVLANWithASmallerMTU(t *testing.T) {
	a, b := testenv.Devices()
	a, b = a.AddVLAN(t, 10, 1500), b.AddVLAN(t, 10, 1500)
	l := check.Must(Listen(t.Context(), net.JoinHostPort(b.IPv4.String(), "0"), patient(small, b)))
	defer l.Close()
	config := small
	config.Device.Source = a.IPv4
	client, server := connectAt(t, l, l.Addr().String(), config)
	if c, s := client.Stats(), server.Stats(); c.MTU != 1024 || s.Address.GID.Addr() != b.IPv4 {
		t.Fatalf("the ends have %+v and %+v", c, s)
	}
	mustMove(t, client, server, &stream{size: 100_000})
}

var manyConnsRole = testenv.NewRole("many", func([]string) error {
	ctx := context.Background()
	a, b := testenv.Devices()
	l := check.Must(Listen(ctx, net.JoinHostPort(b.IPv4.String(), "0"), patient(Config{QPs: 1}, b)))
	defer l.Close()
	for range 4 {
		var server *Conn
		accepted := background(func() (err error) {
			server, err = l.Accept(ctx)
			return err
		})
		client, err := Dial(ctx, l.Addr().String(), patient(Config{QPs: 1}, a))
		if err := errors.Join(err, accepted()); err != nil {
			return err
		}
		defer client.Close()
		defer server.Close()
		if err := errors.Join(move(ctx, client, server, &stream{size: 300_000}, &stream{size: 300_000})); err != nil {
			return err
		}
		fmt.Println(client.Stats().Window)
	}
	return nil
})

func TestDefaultWindowShrinksToFitTheMemlockLimit(t *testing.T) {
	out := testenv.Run(t, testenv.Command{Role: manyConnsRole, NonRoot: true, Memlock: 8 << 20}).Stdout
	if !strings.HasSuffix(out, "\n131072\n") {
		t.Errorf("the windows of 8 ends under 8 MiB are:\n%s", out)
	}
}
