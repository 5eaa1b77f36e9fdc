package uverbs

import (
	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider/route"
	"github.com/goverbs/goverbs/uverbs/work"
)

// AH is an address handle: a path, resolved for the datagrams of a PD's UD
// queue pairs.
type AH struct {
	life  lifetime
	route route.Route
}

// CreateAH resolves a path. Get one from [Context.PathTo] or [Context.ReplyPath].
// Its datagrams are limited to the MTU that the source GID's interface has now.
func (pd *PD) CreateAH(path Path) (*AH, error) {
	c, ah := pd.context, &AH{}
	err := use(func() error {
		if err := path.check(c); err != nil {
			return err
		}
		mtu, err := c.sourceMTU(&path)
		if err != nil {
			return path.explain(c, err)
		}
		handle, encoded, err := c.driver.CreateAH(pd.handle, path.ahAttr(), c.ports[path.Port-1].Ethernet)
		if err != nil {
			return path.explain(c, err)
		}
		ah.route = encoded
		route.SetMTU(&ah.route, int(mtu))
		ah.life.rank, ah.life.release = rankOther, c.destroyer("an address handle", abi.ObjectAH, handle)
		ah.life.dependOn(&pd.life)
		return nil
	}, &pd.life)
	if err != nil {
		return nil, c.failure("create an address handle", err)
	}
	return ah, nil
}

// Dest names a queue pair at the end of the path. Keep it for many sends.
func (ah *AH) Dest(qpn, qkey uint32) *work.Dest {
	return &work.Dest{QPN: qpn, QKey: qkey, Route: ah.route}
}

// Close frees the handle. Sends to it must have completed.
func (ah *AH) Close() error { return ah.life.close() }
