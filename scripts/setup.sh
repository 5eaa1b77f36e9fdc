#!/bin/bash
# setup.sh demo|test: on Debian 12, installs the packages that this make target
# lacks; elsewhere it names them.
# setup.sh kernels [KERNEL...]: puts the guests' kernels in the cache.
set -euo pipefail

on_debian12() { grep -qs '^12\.' /etc/debian_version; }

as_root() {
	if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

fetch_kernels() {
	local kernel pids=() status=0
	for kernel in "${@:-}"; do
		bin/testenv -kernel "$kernel" -fetch &
		pids+=($!)
	done
	for pid in "${pids[@]}"; do wait "$pid" || status=1; done
	return $status
}

if [[ $1 == kernels ]]; then
	if [[ -n ${GOVERBS_DEVICE:-} ]] || fetch_kernels "${@:2}"; then exit 0; fi
	# Package lists that are absent or old name no kernel that can be downloaded.
	on_debian12 || exit 1
	echo "setup: updating the package lists to try again"
	as_root apt-get update -qq
	fetch_kernels "${@:2}"
	exit
fi

case $(uname -m) in
aarch64) qemu=qemu-system-arm:qemu-system-aarch64 ;;
*) qemu=qemu-system-x86:qemu-system-x86_64 ;;
esac

# Each entry is a Debian package and, after the colon, a program or file of it.
needs=()
[[ -n ${GOVERBS_DEVICE:-} ]] ||
	needs+=("$qemu" busybox-static:busybox kmod:modprobe xz-utils:xz zstd:zstd)
[[ $1 == demo ]] ||
	needs+=(util-linux:chrt bsdutils:script gcc:gcc libc6-dev:/usr/include/stdio.h git:git iproute2:rdma qemu-user:qemu-aarch64
		libibverbs-dev:/usr/include/infiniband/verbs.h librdmacm-dev:/usr/include/rdma/rdma_cma.h
		ibverbs-providers:/etc/libibverbs.d/rxe.driver ibverbs-utils:ibv_rc_pingpong
		rdmacm-utils:rping perftest:ib_write_bw)

# The emulated card's layouts are tested against these. The package's name has the release in it.
kernel_headers() {
	apt-cache depends "linux-headers-6.12-$(dpkg --print-architecture)" | sed -n 's/.*Depends: \(linux-headers-.*\)-[^-]*$/\1-common/p'
}

has() {
	if on_debian12; then
		[[ $(dpkg-query -W -f '${db:Status-Status}' "${1%:*}" 2>/dev/null) == installed ]]
	else
		[[ -e ${1#*:} ]] || PATH=$PATH:/usr/sbin:/sbin command -v "${1#*:}" >/dev/null
	fi
}

missing=()
for need in "${needs[@]}"; do
	has "$need" || missing+=("$need")
done

if ! on_debian12; then
	for need in "${missing[@]}"; do
		echo "setup: ${need#*:} is missing (Debian has it in ${need%:*})" >&2
	done
	exit $((${#missing[@]} > 0))
fi

needs_headers=
[[ $1 == demo ]] || compgen -G '/usr/src/linux-headers-6.12*/include/linux/mlx5' >/dev/null || needs_headers=yes

if ((${#missing[@]} > 0)) || [[ -n $needs_headers ]]; then
	as_root apt-get update -qq
	[[ -z $needs_headers ]] || missing+=("$(kernel_headers)")
	echo "setup: installing ${missing[*]%:*}"
	as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]%:*}" >/dev/null
fi
