//go:build !amd64

package place

func copyToRing(dst, src []byte) { copy(dst, src) }

func finishCopies() {}
