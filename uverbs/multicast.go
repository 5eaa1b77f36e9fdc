package uverbs

import "github.com/goverbs/goverbs/internal/kernel/abi"

// MulticastQPN is the QP number to send a group's datagrams to.
const MulticastQPN = 0xffffff

type multicastGroup struct {
	gid GID
	lid uint16
}

func (qp *QP) multicastRequest(group multicastGroup) abi.Mcast {
	return abi.Mcast{GID: group.gid, MLID: group.lid, QPHandle: qp.driver.Handle()}
}

// AttachMulticast makes a UD queue pair receive those datagrams of a group
// that reach its port. Joining the group, so that they do, is package rdmacm's
// work. The LID matters only on InfiniBand.
func (qp *QP) AttachMulticast(gid GID, lid uint16) error {
	return qp.failure("attach group "+gid.String()+" to", use(func() error {
		if qp.config.Type != UD {
			return invalid("only a UD queue pair can receive multicast")
		}
		if !gid.Addr().IsMulticast() {
			return invalid("that is not a multicast address")
		}
		qp.control.Lock()
		defer qp.control.Unlock()
		group := multicastGroup{gid, lid}
		if err := qp.context.kernel.AttachMcast(qp.multicastRequest(group)); err != nil {
			return err
		}
		if qp.groups == nil {
			qp.groups = map[multicastGroup]struct{}{}
		}
		qp.groups[group] = struct{}{}
		return nil
	}, &qp.life))
}

// DetachMulticast undoes AttachMulticast, as Close does too.
func (qp *QP) DetachMulticast(gid GID, lid uint16) error {
	return qp.failure("detach group "+gid.String()+" from", use(func() error {
		qp.control.Lock()
		defer qp.control.Unlock()
		group := multicastGroup{gid, lid}
		if _, attached := qp.groups[group]; !attached {
			return invalid("it isn't attached")
		}
		delete(qp.groups, group)
		return qp.context.kernel.DetachMcast(qp.multicastRequest(group))
	}, &qp.life))
}
