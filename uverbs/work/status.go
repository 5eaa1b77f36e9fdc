package work

import "strconv"

// Status is how a request ended. A failed one is an error, for errors.Is and
// errors.As.
type Status uint8 //nolint:errname // named for its first use, as syscall.Errno is

// The statuses, with the numbers that libibverbs gives them.
//
//nolint:errname // they are statuses first
const (
	Success              Status = 0
	LocalLength          Status = 1
	LocalQPOperation     Status = 2
	LocalProtection      Status = 4
	Flushed              Status = 5
	WindowBind           Status = 6
	BadResponse          Status = 7
	LocalAccess          Status = 8
	RemoteInvalidRequest Status = 9
	RemoteAccess         Status = 10
	RemoteOperation      Status = 11
	RetryExceeded        Status = 12
	RNRRetryExceeded     Status = 13
	RemoteAborted        Status = 16
	Fatal                Status = 19
	ResponseTimeout      Status = 20
	General              Status = 21
)

var statusText = map[Status]struct{ name, cause string }{
	Success:              {"success", ""},
	LocalLength:          {"local length error", "the message is longer than the posted receive, or than the port allows"},
	LocalQPOperation:     {"local QP operation error", "the request doesn't suit the queue pair; on Soft-RoCE also a receive that is too short or a bad local key"},
	LocalProtection:      {"local protection error", "a local slice lies outside its region, or the region is closed, belongs to another PD or lacks local write access"},
	Flushed:              {"flushed", "the queue pair is in the error state, after an earlier failure or a disconnect; if nothing failed before, check this request's local keys"},
	WindowBind:           {"memory window bind error", "the region lacks bind access or doesn't cover the range, or a type 2 window is still bound"},
	BadResponse:          {"bad response", "the peer answered with an unexpected opcode, as when it goes away in the midst of a Read or, on Soft-RoCE, its interface's queue overflows; otherwise check that both ends use the same PSNs and path MTU"},
	LocalAccess:          {"local access error", "the peer's write with immediate named memory here that it may not write"},
	RemoteInvalidRequest: {"remote invalid request", "the peer's queue pair doesn't allow this operation, its receive is too short, or more reads are in flight than it accepts"},
	RemoteAccess:         {"remote access error", "the remote key is wrong or revoked, the range lies outside the peer's region, or the region lacks the access"},
	RemoteOperation:      {"remote operation error", "the peer could not complete the request; most often its receive is too short or has a bad key"},
	RetryExceeded:        {"transport retries exceeded", "the peer never acknowledged: it is gone or not yet in RTR, the QPN, PSN or GID is wrong, or the path drops packets, perhaps only those above its MTU"},
	RNRRetryExceeded:     {"receiver-not-ready retries exceeded", "the peer has no receive posted"},
	RemoteAborted:        {"remote abort", "the peer abandoned the operation"},
	Fatal:                {"fatal error", "the device failed; see the kernel log"},
	ResponseTimeout:      {"response timeout", "the peer didn't answer in time"},
	General:              {"general error", "the device gave no standard reason; see the vendor error and the kernel log"},
}

// String returns the status's short name.
func (s Status) String() string {
	if text, ok := statusText[s]; ok {
		return text.name
	}
	return "status " + strconv.Itoa(int(s))
}

// Error returns the name and the likely cause.
func (s Status) Error() string {
	if cause := statusText[s].cause; cause != "" {
		return s.String() + ": " + cause
	}
	return s.String()
}
