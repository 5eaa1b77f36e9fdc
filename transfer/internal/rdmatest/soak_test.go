package rdmatest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"log/slog"
	"math/rand/v2"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/transfer"
	"github.com/goverbs/goverbs/transfer/internal/suite"
)

// The holder writes a slot in scattered blocks, with a notification that has the
// slot's checksum, and reads it back. The owner checks the slot when the
// notification comes, and answers in the ticket's second part, so that the
// holder knows when it may write the slot again.
const (
	soakFaults = 60
	soakBlock  = 12 << 10
	soakBlocks = 48
	soakSlot   = soakBlocks * soakBlock
	answerSize = 8
)

func soakConfig(devices string) transfer.Config {
	return transfer.Config{Devices: strings.Split(devices, ","), Logger: slog.New(slog.DiscardHandler), ACKTimeout: 33 * time.Millisecond}
}

var soakOwner = testenv.NewRole("soak-owner", func(args []string) error {
	config := soakConfig(args[0])
	config.Listen = "127.0.0.1:7480" // each run at the address of the last
	engine := check.Must(transfer.Open(config))
	answer, slot := check.Must(engine.Alloc(answerSize, suite.ReadWrite)), check.Must(engine.Alloc(soakSlot, suite.ReadWrite))
	ticket := check.Must(engine.Export(suite.ReadWrite, slot.All(), answer.All()))
	fmt.Println("ticket", ticket)
	seen := map[string]bool{}
	for {
		message := check.Must(ticket.Receive(context.Background()))
		id, sum := message[:answerSize], binary.BigEndian.Uint32(message[answerSize:])
		if seen[string(id)] {
			return errors.New("WRONG: a notification came twice")
		}
		seen[string(id)] = true
		if crc32.ChecksumIEEE(slot.Bytes()) != sum {
			return errors.New("WRONG: a notification came before its data")
		}
		copy(answer.Bytes(), id)
	}
})

var soakHolder = testenv.NewRole("soak-holder", func(args []string) error {
	engine := check.Must(transfer.Open(soakConfig(args[0])))
	defer engine.Close()
	remote, err := engine.Connect(context.Background(), args[1])
	if err != nil {
		return err
	}
	source, target := check.Must(engine.Alloc(soakSlot, transfer.Local)), check.Must(engine.Alloc(soakSlot, transfer.Local))
	for {
		err := soakRound(remote, source, target)
		_, failures := suite.Totals(remote)
		if err != nil {
			return err
		}
		fmt.Println("verified", failures)
	}
})

func soakRound(remote *transfer.Remote, source, target *transfer.Region) error {
	ctx, cancel := context.WithTimeoutCause(context.Background(), check.Patience, errors.New("WRONG: a batch hung"))
	defer cancel()
	items := make([]transfer.Item, soakBlocks)
	for i, place := range rand.Perm(soakBlocks) {
		items[i] = transfer.Item{Local: source, LocalOffset: place * soakBlock, RemoteOffset: place * soakBlock, Length: soakBlock}
	}

	// The bytes of a batch that is cut short must not land on those of the next.
	suite.Scramble(source.Bytes())
	brief, cancelBrief := context.WithTimeout(ctx, rand.N(20*time.Millisecond))
	err := remote.Write(brief, items...)
	cancelBrief()
	if err != nil && !errors.Is(err, context.DeadlineExceeded) {
		return err
	}

	suite.Scramble(source.Bytes())
	id := binary.BigEndian.AppendUint64(nil, rand.Uint64())
	message := binary.BigEndian.AppendUint32(id, crc32.ChecksumIEEE(source.Bytes()))
	if err := remote.Do(ctx, &transfer.Batch{Op: transfer.Write, Items: items, Notification: message}); err != nil {
		return err
	}
	if err := remote.Read(ctx, transfer.Item{Local: target, Length: soakSlot}); err != nil {
		return err
	}
	if !bytes.Equal(target.Bytes(), source.Bytes()) {
		return errors.New("WRONG: other bytes were read than written")
	}
	for !bytes.Equal(target.Bytes()[:answerSize], id) {
		if err := remote.Read(ctx, transfer.Item{Local: target, Part: 1, Length: answerSize}); err != nil {
			return err
		}
	}
	return nil
}

type soak struct {
	t                *testing.T
	holders, owners  []testenv.Device
	holder, owner    *testenv.Process
	ticket           string
	rounds, failures int
}

func (s *soak) startOwner() {
	s.owner = testenv.Start(s.t, testenv.Command{Role: soakOwner, Args: []string{strings.Join(namesOf(s.owners...), ",")}})
	s.ticket = s.owner.WaitFor("ticket ")
}

func (s *soak) startHolder() {
	s.holder = testenv.Start(s.t, testenv.Command{Role: soakHolder, Args: []string{strings.Join(namesOf(s.holders...), ","), s.ticket}})
}

// awaitRounds waits for more verified rounds. Any complaint of either end is wrong.
func (s *soak) awaitRounds(more int) {
	rounds := func() int { return strings.Count(s.holder.Stdout(), "\n") }
	goal := rounds() + more
	check.Eventually(s.t, "verified rounds", func() bool {
		time.Sleep(20 * time.Millisecond)
		if complaints := s.holder.Stderr() + s.owner.Stderr(); complaints != "" {
			s.t.Fatal(complaints)
		}
		return rounds() >= goal
	})
}

// endHolder waits for the holder's end, adds up its counts, and returns its complaint.
func (s *soak) endHolder() string {
	result := s.holder.Wait()
	failures := 0
	for line := range strings.Lines(result.Stdout) {
		s.rounds++
		_, _ = fmt.Sscanf(line, "verified %d", &failures) // a kill may cut the last line
	}
	s.failures += failures
	return result.Stderr
}

func (s *soak) killHolder() {
	s.holder.Signal(syscall.SIGKILL)
	if complaint := s.endHolder(); complaint != "" {
		s.t.Fatal(complaint)
	}
	// Its last notification is checked before the next holder writes.
	time.Sleep(time.Second)
}

func (s *soak) killOwner() {
	s.owner.Signal(syscall.SIGKILL)
	if complaint := s.owner.Wait().Stderr; complaint != "" {
		s.t.Fatal(complaint)
	}
	s.startOwner()
	if complaint := s.endHolder(); !strings.Contains(complaint, transfer.ErrOwnerGone.Error()) {
		s.t.Fatalf("after its owner's death the holder said: %s", complaint)
	}
}

func TestSoakFaults(t *testing.T) {
	if os.Getenv("GOVERBS_SOAK") == "" {
		t.Skip("set GOVERBS_SOAK")
	}
	a, b := testenv.Devices()
	s := &soak{t: t, holders: []testenv.Device{a, testenv.AddDevice(t)}, owners: []testenv.Device{b, testenv.AddDevice(t)}}
	loss := testenv.Impair(t, testenv.Faults{LossPercent: 1, DuplicatePercent: 0.2})
	s.startOwner()
	s.startHolder()
	random := rand.New(rand.NewPCG(5, 6))
	for fault := range soakFaults {
		s.awaitRounds(2)
		switch fault % 4 {
		case 0:
			s.killHolder()
			s.startHolder()
		case 1:
			s.killOwner()
			s.startHolder()
		default:
			plug := append(s.holders, s.owners...)[random.IntN(4)].Unplug(t)
			s.awaitRounds(3)
			plug()
		}
	}
	s.awaitRounds(2)
	s.killHolder()
	t.Logf("%d faults, %d verified rounds, %d failures of paths, %d packets dropped", soakFaults, s.rounds, s.failures, loss.Dropped())
	if s.failures == 0 || loss.Dropped() == 0 {
		t.Error("the faults didn't happen")
	}
}
