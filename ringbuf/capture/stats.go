package capture

// Stats counts a Receiver's work since Listen. In ModeWrite, a block counts as
// a packet.
type Stats struct {
	Observations int64 `json:"observations"` // ended
	Interrupted  int64 `json:"interrupted"`  // streams that their sender did not end
	Bytes        int64 `json:"bytes"`        // published, filler included

	Packets int64 `json:"packets"` // put in the ring
	Moved   int64 `json:"moved"`   // those that a device put elsewhere first
	Missing int64 `json:"missing"` // places with filler

	// Lost counts packets that the sender's end mark counted, and that have
	// neither a place nor another counter: any that never came if there are
	// no sequence numbers, and otherwise those before the first to arrive.
	Lost int64 `json:"lost"`

	// Packets that arrived and were left out.
	Dropped     int64 `json:"dropped"` // the ring was full
	Late        int64 `json:"late"`    // their block was already published
	Duplicates  int64 `json:"duplicates"`
	WrongLength int64 `json:"wrong_length"`
	Stray       int64 `json:"stray"` // their number was far from the stream's, or their format refused them

	// KernelDrops counts datagrams for which a socket had no room. One may
	// hold several packets that the kernel has joined.
	KernelDrops int64 `json:"kernel_drops"`

	// DeviceDrops counts packets, of any program, for which the port had no
	// buffer. Soft-RoCE doesn't count them.
	DeviceDrops int64 `json:"device_drops"`
}

// Stats returns the counters. It may be called at any time, from anywhere.
func (r *Receiver) Stats() Stats {
	r.mu.Lock()
	s := r.stats
	r.mu.Unlock()
	s.KernelDrops, s.DeviceDrops = r.drops.read()
	return s
}

func (r *Receiver) publish(current stream) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stats = r.total
	r.stats.Observations, r.stats.Bytes = r.sink.observations, r.sink.bytes
	if current != nil {
		current.count(&r.stats)
	}
}
