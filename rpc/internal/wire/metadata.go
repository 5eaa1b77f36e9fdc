package wire

// MetadataSize returns how many bytes [AppendMetadata] adds.
func MetadataSize(md map[string][]string) (size int) {
	for key, values := range md {
		for _, value := range values {
			size += 4 + len(key) + len(value)
		}
	}
	return size
}

// AppendMetadata encodes md, of at most [MaxMetadataSize], as pairs of strings.
func AppendMetadata(b []byte, md map[string][]string) []byte {
	for key, values := range md {
		for _, value := range values {
			b = append(le.AppendUint16(b, uint16(len(key))), key...)
			b = append(le.AppendUint16(b, uint16(len(value))), value...)
		}
	}
	return b
}

// ParseMetadata decodes metadata into memory of its own.
func ParseMetadata(b []byte) (map[string][]string, error) {
	if len(b) == 0 {
		return nil, nil
	}
	md := map[string][]string{}
	for text := string(b); text != ""; {
		key, rest, keyOK := cutString(text)
		value, rest, valueOK := cutString(rest)
		if !keyOK || !valueOK {
			return nil, Violation("metadata is cut short")
		}
		md[key] = append(md[key], value)
		text = rest
	}
	return md, nil
}

func cutString(text string) (first, rest string, ok bool) {
	if len(text) < 2 {
		return "", "", false
	}
	end := 2 + int(text[0]) + int(text[1])<<8
	if len(text) < end {
		return "", "", false
	}
	return text[2:end], text[end:], true
}
