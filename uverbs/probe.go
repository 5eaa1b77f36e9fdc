package uverbs

import (
	"errors"
	"fmt"
)

// Probe tries on the named device each kind of kernel command that goverbs
// can't do without. That tells more than a version number, since distributions
// give old kernels new drivers. If one is missing, the error names it and
// matches errors.ErrUnsupported.
func Probe(name string) error {
	c, err := Open(name)
	if err == nil {
		err = errors.Join(c.probe(), c.Close())
	}
	if errors.Is(err, errUnknownMethod) {
		return fmt.Errorf("%w; Linux 5.10 and later have it", err)
	}
	return err
}

func (c *Context) probe() error {
	if _, err := c.gidTable(1); err != nil {
		return err
	}
	pd, err := c.AllocPD()
	if err != nil {
		return err
	}
	cq, err := c.CreateCQ(CQConfig{Entries: 2})
	if err != nil {
		return err
	}
	_, err = pd.CreateQP(QPConfig{SendCQ: cq, SendDepth: 1, RecvDepth: 1})
	return err
}
