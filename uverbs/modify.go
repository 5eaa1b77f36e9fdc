package uverbs

import "github.com/goverbs/goverbs/internal/kernel/abi"

// Modify changes the attributes in mask, and with AttrState the state. A
// refusal is a [*TransitionError]. [QP.Connect] does all the usual steps.
//
// A move to ERR flushes the outstanding requests. A move to RESET drops them,
// and their unpolled completions.
func (qp *QP) Modify(attr QPAttr, mask AttrMask) error {
	return qp.failure("modify", use(func() error {
		qp.control.Lock()
		defer qp.control.Unlock()
		return qp.modifyLocked(attr, mask)
	}, &qp.life))
}

func (qp *QP) modifyLocked(attr QPAttr, mask AttrMask) error {
	c, wanted := qp.context, attr.State
	check := func() *TransitionError {
		attr.State = wanted
		if mask&AttrState == 0 {
			attr.State = qp.state
		}
		return checkTransition(qp.config.Type, qp.state, attr.State, mask)
	}
	// The device moves a queue pair to SQE or ERR by itself, so look before
	// blaming the caller.
	refusal := check()
	if refusal != nil && qp.refreshStateLocked() {
		refusal = check()
	}
	if refusal != nil {
		return refusal
	}
	err := attr.check(c, mask)
	if err == nil {
		err = qp.applyLocked(&attr, mask|AttrState)
	}
	if err == nil {
		return nil
	}
	if qp.refreshStateLocked() {
		refusal = check()
		if refusal != nil {
			return refusal
		}
	}
	refusal = &TransitionError{Type: qp.config.Type, From: qp.state, To: attr.State, Err: err}
	if mask&AttrPath != 0 && attr.Path.isRoutingFailure(err) {
		refusal.Source, refusal.Destination = attr.Path.source(c), attr.Path.GID
	}
	return refusal
}

func (qp *QP) applyLocked(attr *QPAttr, mask AttrMask) error {
	var datagramMTU MTU
	if qp.config.Type == UD && mask&AttrPort != 0 {
		port, err := qp.context.Port(attr.Port)
		if err != nil {
			return err
		}
		datagramMTU = port.MTU
	}
	reset := attr.State == StateReset
	defer qp.lockQueues(reset)()
	if err := qp.driver.Modify(attr.encode(qp.driver.Handle(), mask)); err != nil {
		return err
	}
	if reset {
		qp.noteDroppedLocked(qp.driver.Clear())
	}
	if datagramMTU != 0 { // rxe drops a longer one and reports success
		qp.rules.maxLength = uint64(datagramMTU)
	}
	qp.setStateLocked(attr.State)
	return nil
}

// refreshStateLocked reports whether the device has changed the state by itself.
func (qp *QP) refreshStateLocked() bool {
	if qp.state < StateRTR && qp.config.Type != XRCTarget { // another process may move a target
		return false
	}
	now, err := qp.context.kernel.QueryQP(qp.driver.Handle(), abi.QPState)
	if err != nil || QPState(now.QPState) == qp.state {
		return false
	}
	defer qp.lockQueues(false)()
	qp.setStateLocked(QPState(now.QPState))
	return true
}

// Query asks the device for the queue pair's state and attributes.
func (qp *QP) Query() (QPAttr, error) {
	var raw abi.QueryQPResp
	err := use(func() (err error) {
		raw, err = qp.context.kernel.QueryQP(qp.driver.Handle(), uint32(AttrDestQPN<<1-1))
		return err
	}, &qp.life)
	if err != nil {
		return QPAttr{}, qp.failure("query", err)
	}
	return decodeQPAttr(&raw), nil
}
