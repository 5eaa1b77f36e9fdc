package wire

import (
	"bytes"
	"reflect"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

func sample() Ticket {
	ticket := Ticket{Run: 0x0102030405060708, Number: 9, Addresses: []string{"192.0.2.2:7480", "[2001:db8::2]:7480"}}
	new(Key).Sign(&ticket)
	return ticket
}

func TestTicketSurvivesFilesAndTerminals(t *testing.T) {
	want := sample()
	text := want.Text()
	for _, saved := range []string{text, text + "\r\n", "\ufeff" + text + "\n", ` "` + text + `"`, text[:40] + "\n  " + text[40:]} {
		if got, err := ParseTicket(saved); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%q gives %+v, %v", saved, got, err)
		}
	}
}

func TestEveryCutAndEveryTypoIsRefused(t *testing.T) {
	ticket := sample()
	text := ticket.Text()
	for i := range len(text) {
		damaged := []string{text[:i], text[:i] + text[i+1:]}
		for _, letter := range "AB0_-z" {
			damaged = append(damaged, text[:i]+string(letter)+text[i+1:])
		}
		for _, other := range damaged {
			if _, err := ParseTicket(other); err == nil && other != text {
				t.Fatalf("%q was accepted", other)
			}
		}
	}
}

func TestRefusalsSayWhy(t *testing.T) {
	ticket := sample()
	text := ticket.Text()
	ticket.Addresses = []string{"\x1b[2J:1"}
	for bad, says := range map[string]string{
		"":                                 "empty",
		"192.0.2.2:7480":                   `doesn't begin with "goverbs1_"`,
		text[:50]:                          "cut short or altered",
		strings.Replace(text, "1", "2", 1): "version 2",
		strings.Repeat(text, 100):          "at most 8192",
		ticket.Text():                      `"\x1b[2J:1" is not HOST:PORT`,
	} {
		_, err := ParseTicket(bad)
		check.Says(t, err, says)
	}
}

func TestSecretCoversEveryField(t *testing.T) {
	if ticket := sample(); !new(Key).Signed(&ticket) || (&Key{1}).Signed(&ticket) {
		t.Fatal("the secret doesn't depend on the key alone")
	}
	for i, alter := range []func(*Ticket){
		func(t *Ticket) { t.Run++ },
		func(t *Ticket) { t.Number++ },
		func(t *Ticket) { t.Addresses = t.Addresses[:1] },
		func(t *Ticket) { t.Secret[15]++ },
	} {
		ticket := sample()
		alter(&ticket)
		if new(Key).Signed(&ticket) {
			t.Errorf("change %d went unnoticed", i)
		}
	}
}

func FuzzParseTicket(f *testing.F) {
	ticket := sample()
	f.Add(ticket.Text(), "host:1")
	f.Add("goverbs7_", "[::1]:2")
	f.Fuzz(func(t *testing.T, text, address string) {
		// The second has a right checksum, and so reaches the checks behind that.
		ticket.Addresses = []string{address}
		for _, text := range []string{text, ticket.Text()} {
			parsed, err := ParseTicket(text)
			if err != nil {
				continue
			}
			if again, err := ParseTicket(parsed.Text()); err != nil || !reflect.DeepEqual(again, parsed) {
				t.Fatalf("%+v came back as %+v, %v", parsed, again, err)
			}
		}
	})
}

func FuzzParseChain(f *testing.F) {
	chain := Chain{Path: Path{Holder{"ticket", 7}, 3, 2}, Slices: []Slice{{1 << 40, 2, 5}, {0, 0, 1}}}
	f.Add(append(chain.Append(nil), "sixsix"...))
	f.Fuzz(func(t *testing.T, data []byte) {
		chain, rest, err := ParseChain(data)
		if err == nil && (chain.Size() > MaxChainBytes || !bytes.Equal(append(chain.Append(nil), rest...), data)) {
			t.Fatalf("%x gives %+v and %x", data, chain, rest)
		}
	})
}
