// Package wire has the formats of package transfer: tickets, control messages,
// and the slices that travel over TCP. It does no I/O.
package wire

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"strings"
)

// A ticket's text is ticketPrefix, then these bytes in URL-safe base64:
//
//	secret (16)  run (8)  number (8)  addresses, with spaces between  CRC-32 (4)
const (
	ticketWord   = "goverbs"
	ticketPrefix = ticketWord + "1_"

	secretSize   = 16
	headerSize   = secretSize + 8 + 8
	checksumSize = 4
)

// The limits of a ticket.
const (
	MaxAddresses     = 16
	MaxAddressLength = 300
	maxTicketLength  = 8 << 10
)

var encoding = base64.RawURLEncoding.Strict()

// A Ticket names memory of one run of an engine, and proves the right to it.
type Ticket struct {
	Run       uint64   // random, for each engine
	Number    uint64   // never reused within a run
	Addresses []string // HOST:PORT, where the owner listens
	Secret    [secretSize]byte
}

// A Key makes and checks the secrets of one engine's tickets. With it an owner
// tells a revoked ticket from a forged one, without remembering either.
type Key [32]byte

// Sign sets the ticket's secret.
func (k *Key) Sign(t *Ticket) { t.Secret = k.secret(t) }

// Signed reports whether the ticket is as Sign left it.
func (k *Key) Signed(t *Ticket) bool {
	secret := k.secret(t)
	return hmac.Equal(secret[:], t.Secret[:])
}

func (k *Key) secret(t *Ticket) [secretSize]byte {
	mac := hmac.New(sha256.New, k[:])
	mac.Write(t.appendSigned(nil))
	return [secretSize]byte(mac.Sum(nil))
}

func (t *Ticket) appendSigned(data []byte) []byte {
	data = binary.BigEndian.AppendUint64(data, t.Run)
	data = binary.BigEndian.AppendUint64(data, t.Number)
	return append(data, strings.Join(t.Addresses, " ")...)
}

// Text returns the ticket as one printable word.
func (t *Ticket) Text() string {
	data := t.appendSigned(append([]byte(nil), t.Secret[:]...))
	data = binary.BigEndian.AppendUint32(data, crc32.ChecksumIEEE(data))
	return ticketPrefix + encoding.EncodeToString(data)
}

var errDamaged = errors.New("it was cut short or altered; copy the whole word again")

// ParseTicket reads what Text wrote. It ignores what files and terminals add: a
// byte order mark, quotes around it, and white space. Its errors never quote
// the text, which may hold a secret.
func ParseTicket(text string) (Ticket, error) {
	if len(text) > maxTicketLength {
		return Ticket{}, fmt.Errorf("it has %d bytes, and a ticket at most %d", len(text), maxTicketLength)
	}
	text = strings.Trim(strings.Join(strings.Fields(text), ""), "\ufeff\"'")
	encoded, current := strings.CutPrefix(text, ticketPrefix)
	if !current {
		return Ticket{}, explainPrefix(text)
	}
	data, err := encoding.DecodeString(encoded)
	if err != nil || len(data) < headerSize+checksumSize {
		return Ticket{}, errDamaged
	}
	end := len(data) - checksumSize
	if binary.BigEndian.Uint32(data[end:]) != crc32.ChecksumIEEE(data[:end]) {
		return Ticket{}, errDamaged
	}
	t := Ticket{
		Secret:    [secretSize]byte(data),
		Run:       binary.BigEndian.Uint64(data[secretSize:]),
		Number:    binary.BigEndian.Uint64(data[secretSize+8:]),
		Addresses: strings.Split(string(data[headerSize:end]), " "),
	}
	if err := CheckAddresses(t.Addresses); err != nil {
		return Ticket{}, err
	}
	return t, nil
}

func explainPrefix(text string) error {
	var version uint8
	if _, err := fmt.Sscanf(text, ticketWord+"%3d", &version); err == nil && version != 1 {
		return fmt.Errorf("it is of version %d, and this program reads version 1", version)
	}
	if text == "" {
		return errors.New("it is empty")
	}
	return fmt.Errorf("it doesn't begin with %q", ticketPrefix)
}

// CheckAddresses refuses addresses that a ticket can't hold.
func CheckAddresses(addresses []string) error {
	if len(addresses) > MaxAddresses {
		return fmt.Errorf("%d addresses are more than a ticket's %d", len(addresses), MaxAddresses)
	}
	for _, address := range addresses {
		host, port, err := net.SplitHostPort(address)
		unprintable := strings.ContainsFunc(address, func(r rune) bool { return r <= ' ' || r > '~' })
		if err != nil || host == "" || port == "" || unprintable || len(address) > MaxAddressLength {
			return fmt.Errorf("the address %.80q is not HOST:PORT", address)
		}
	}
	return nil
}
