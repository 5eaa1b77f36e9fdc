package transfer

// A holder takes "no such session" to mean that its queue pairs are gone, so a
// session closes them before it leaves its ticket's map.

import (
	"errors"
	"sync"
	"time"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/transfer/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// sessionTimeouts is how many times Config.Timeout a session outlives its
// holder's last call. A holder that comes back later gets a new one.
const sessionTimeouts = 3

// A session is what an owner keeps for one holder of a ticket.
type session struct {
	ticket *Ticket
	holder uint64
	began  time.Time

	// Guarded by ticket.mu.
	calls    int
	expiry   *time.Timer // runs while there are no calls
	left     bool
	ended    bool
	notified uint64 // the sequence number of the last notification
	ends     map[int]*pathEnd
}

// A pathEnd is the owner's end of one path.
type pathEnd struct {
	sync.Mutex
	generation uint64             // the latest that was connected or fenced
	reply      *wire.ConnectReply // nil unless it is connected
	qp         *uverbs.QP
}

// enter returns a holder's session, which is new if it had none. Call exit after.
func (t *Ticket) enter(holder uint64) (*session, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if isClosed(t.revoked) {
		return nil, errRefusedRevoked
	}
	s := t.sessions[holder]
	if s == nil {
		e := t.engine
		holders := e.server.holders.Add(1)
		if holders > int64(e.config.MaxPeers) {
			e.server.holders.Add(-1)
			return nil, rpc.Errorf(wire.CodeLimit, "the owner has its %d holders (Config.MaxPeers)", e.config.MaxPeers)
		}
		s = &session{ticket: t, holder: holder, began: time.Now(), ends: map[int]*pathEnd{}}
		s.expiry = time.AfterFunc(s.lifetime(), s.expire)
		t.sessions[holder] = s
	}
	s.calls++
	s.expiry.Stop()
	return s, nil
}

func (s *session) lifetime() time.Duration { return sessionTimeouts * s.ticket.engine.config.Timeout }

func (s *session) exit() {
	s.ticket.mu.Lock()
	defer s.ticket.mu.Unlock()
	s.calls--
	switch {
	case s.calls > 0 || s.ended:
	case s.left:
		s.endLocked()
	default:
		s.expiry.Reset(s.lifetime())
	}
}

// leave has the session end with its last call.
func (s *session) leave() {
	s.ticket.mu.Lock()
	defer s.ticket.mu.Unlock()
	s.left = true
}

func (s *session) expire() {
	s.ticket.mu.Lock()
	defer s.ticket.mu.Unlock()
	if s.calls == 0 && !s.ended {
		s.endLocked()
	}
}

func (s *session) endLocked() {
	e := s.ticket.engine
	for _, end := range s.ends {
		end.Lock()
		if err := end.closeLocked(); err != nil {
			e.config.Logger.Error("transfer: a holder's queue pair could not be destroyed", "err", err)
		}
		end.Unlock()
	}
	s.ended = true
	s.expiry.Stop()
	delete(s.ticket.sessions, s.holder)
	e.server.holders.Add(-1)
}

func (end *pathEnd) closeLocked() (err error) {
	if end.qp != nil {
		err = end.qp.Close()
	}
	end.qp = nil
	end.reply = nil
	return err
}

// endOf returns the owner's end of a path.
func (s *session) endOf(path wire.Path) (*pathEnd, error) {
	s.ticket.mu.Lock()
	defer s.ticket.mu.Unlock()
	return s.endOfLocked(path)
}

func (s *session) endOfLocked(path wire.Path) (*pathEnd, error) {
	if path.Index < 0 || path.Index >= wire.MaxPaths {
		return nil, rpc.Errorf(rpc.InvalidArgument, "path %d is outside 0 to %d", path.Index, wire.MaxPaths-1)
	}
	if s.ends[path.Index] == nil {
		s.ends[path.Index] = new(pathEnd)
	}
	return s.ends[path.Index], nil
}

var errRefusedFenced = rpc.Errorf(rpc.Aborted, "the owner has closed that connection of the path")

func (s *session) connect(request *wire.ConnectRequest) (reply *wire.ConnectReply, err error) {
	end, err := s.endOf(request.Path)
	if err != nil {
		return nil, err
	}
	err = s.ticket.useMemory(func() error {
		end.Lock()
		defer end.Unlock()
		if request.Generation > end.generation {
			end.generation = request.Generation
			if err := end.replaceLocked(s.ticket, request); err != nil {
				return errors.Join(err, end.closeLocked())
			}
		}
		if request.Generation != end.generation || end.reply == nil {
			return errRefusedFenced
		}
		reply = end.reply
		return nil
	})
	return reply, err
}

func (end *pathEnd) replaceLocked(t *Ticket, request *wire.ConnectRequest) error {
	if err := end.closeLocked(); err != nil {
		return err
	}
	e := t.engine
	if e.config.TCP {
		end.reply = new(wire.ConnectReply)
		return nil
	}
	if request.Port < 0 || request.Port >= len(e.ports) {
		return rpc.Errorf(rpc.InvalidArgument, "the owner has no port %d", request.Port)
	}
	p, d := e.ports[request.Port], t.domains[request.Port]
	if d == nil || d.device != p.device.Load() {
		return uverbs.ErrDeviceRemoved
	}
	address, err := p.addressFor(d.device, request.Endpoint.GID)
	if err != nil {
		return err
	}
	end.qp, err = lock(func() (*uverbs.QP, error) {
		return d.pd.CreateQP(uverbs.QPConfig{SendCQ: d.device.idleCQ, SendDepth: 1, RecvDepth: -1})
	})
	if err != nil {
		return err
	}
	local, class := end.qp.Endpoint(address), e.config.classWith(request.Class)
	err = end.qp.Connect(local, request.Endpoint, uverbs.ConnectConfig{
		Access: uverbs.RemoteRead | uverbs.RemoteWrite, TrafficClass: class.TOS, SL: class.SL,
	})
	if err == nil {
		end.reply = &wire.ConnectReply{Endpoint: local, Parts: d.parts, Probe: d.probe}
	}
	return err
}

// fence makes sure that nothing more lands from one connection of a path.
func (t *Ticket) fence(path wire.Path) error {
	end, err := t.findEnd(path)
	if end == nil {
		return err
	}
	end.Lock()
	defer end.Unlock()
	if path.Generation < end.generation {
		return nil
	}
	end.generation = path.Generation
	return end.closeLocked()
}

// findEnd returns nil if the holder has no session.
func (t *Ticket) findEnd(path wire.Path) (*pathEnd, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.sessions[path.ID]
	if s == nil {
		return nil, nil
	}
	return s.endOfLocked(path)
}

func (s *session) notify(n *wire.Notification) error {
	t := s.ticket
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case n.Sequence <= s.notified: // a repeat
		return nil
	case s.ended:
		return errRefusedRevoked
	case len(n.Message) > MaxNotification:
		return rpc.Errorf(rpc.InvalidArgument, "a notification has at most %d bytes", MaxNotification)
	case n.Age > time.Since(s.began):
		return rpc.Errorf(rpc.Aborted, "the holder was away for so long that the owner can't tell whether it has had this notification")
	case len(t.notifications) >= maxWaitingNotifications:
		return rpc.Errorf(wire.CodeLimit, "%d notifications wait for the owner to receive them", len(t.notifications))
	}
	s.notified = n.Sequence
	t.notifications = append(t.notifications, n.Message)
	signal(t.notified)
	return nil
}
