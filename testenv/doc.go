// Package testenv gives Go tests real RDMA devices, on machines that have none.
//
//	func TestMain(m *testing.M) { testenv.Main(m) }
//
// [Main] boots a QEMU guest, once for the package, and runs the same test binary
// in it as root. Flags, output, exit status, profiles and coverage pass through.
// The guest sees the host's files read-only; [testing.T.TempDir] is in its memory.
// There, [Devices] are two Soft-RoCE devices joined by a wire on which tests can
// cause faults: see [Impair] and the methods of [Device]. [Start] runs other
// programs or a [Role] of the test binary, and [CheckLeaks] checks what a test
// leaves behind.
//
// These environment variables are its settings:
//
//	GOVERBS_KERNEL         5.10, 6.1 or 6.12 (Debian's, fetched once), host (the
//	                       running one), or the path of a vmlinuz-RELEASE file;
//	                       by default 6.1 on Debian 12 and host elsewhere
//	GOVERBS_CARD           mlx5: two emulated ConnectX cards in place of Soft-RoCE;
//	                       mlx5-nowc: the same without write combining
//	GOVERBS_DEVICE         no guest: a device of the host, two with a comma between
//	                       them, or "rxe" to make two for the run (needs root)
//	GOVERBS_GUEST_TIMEOUT  ends a hung guest; by default 50 s after -timeout
//	GOVERBS_GUEST_CPUS     2 by default
//	GOVERBS_GUEST_MIB      memory, 2048 by default
//	GOVERBS_GUEST_CONSOLE  if set, the messages of the kernel and the cards go
//	                       to standard error
//
// The package works on Linux only.
package testenv
