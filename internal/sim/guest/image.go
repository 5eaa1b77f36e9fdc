//go:build linux

package guest

import (
	"bytes"
	"context"
	"debug/elf"
	"encoding/binary"
	"io"
	"os"
	"path/filepath"
)

// unpackImage stores the kernel image in dir: as the ELF file inside it if QEMU
// can start that directly, since an emulated CPU needs seconds to decompress it.
func unpackImage(ctx context.Context, from, dir string) error {
	image, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	to := filepath.Join(dir, imageFile)
	if packed, ext := payload(image); packed != nil {
		defer os.Remove(to + ext)
		if os.WriteFile(to+ext, packed, 0o644) == nil && unpackFile(ctx, to+ext, to) == nil && hasPVHEntry(to) {
			return nil
		}
	}
	return os.WriteFile(to, image, 0o644)
}

// payload finds the compressed kernel in an x86 bzImage, and its usual file
// name extension. Offsets are those of the kernel's boot protocol.
func payload(image []byte) (packed []byte, ext string) {
	const setupSectors, signature, payloadOffset, payloadLength = 0x1f1, 0x202, 0x248, 0x24c
	if len(image) < payloadLength+4 || !bytes.HasPrefix(image[signature:], []byte("HdrS")) {
		return nil, ""
	}
	start := (int(image[setupSectors])+1)*512 + int(binary.LittleEndian.Uint32(image[payloadOffset:]))
	end := start + int(binary.LittleEndian.Uint32(image[payloadLength:])) - 4 // the unpacked size follows
	if start >= end || end > len(image) {
		return nil, ""
	}
	for ext, magic := range map[string]string{".xz": "\xfd7zXZ", ".zst": "\x28\xb5\x2f\xfd"} {
		if bytes.HasPrefix(image[start:end], []byte(magic)) {
			return image[start:end], ext
		}
	}
	return nil, ""
}

// hasPVHEntry looks for the note that names the entry point which QEMU uses.
func hasPVHEntry(path string) bool {
	const phys32EntryNote = "\x12\x00\x00\x00Xen\x00" // its type, then its owner
	f, err := elf.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	for _, p := range f.Progs {
		if p.Type == elf.PT_NOTE {
			if notes, _ := io.ReadAll(p.Open()); bytes.Contains(notes, []byte(phys32EntryNote)) {
				return true
			}
		}
	}
	return false
}
