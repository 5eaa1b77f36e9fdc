package uverbs

import "github.com/goverbs/goverbs/internal/kernel/abi"

// PD is a protection domain. A queue pair reaches only the memory of its own
// PD, so give each peer that must be kept apart a PD of its own.
type PD struct {
	life    lifetime
	context *Context
	handle  uint32
}

// AllocPD makes a protection domain.
func (c *Context) AllocPD() (*PD, error) {
	pd := &PD{context: c}
	err := use(func() (err error) {
		if pd.handle, err = c.driver.AllocPD(); err != nil {
			return err
		}
		pd.life.rank, pd.life.release = rankOther, c.destroyer("a PD", abi.ObjectPD, pd.handle)
		pd.life.dependOn(&c.life)
		return nil
	}, &c.life)
	if err != nil {
		return nil, c.failure("allocate a PD", err)
	}
	return pd, nil
}

// Context returns the device that the PD was made on.
func (pd *PD) Context() *Context { return pd.context }

// Close closes the PD and everything made from it.
func (pd *PD) Close() error { return pd.life.close() }
