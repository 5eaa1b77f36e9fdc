package configfile

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/tailscale/hujson"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// MaxSize bounds a file, in bytes.
const MaxSize = 4 << 20

const maxDepth = 1000

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

func parseSyntax(data []byte) (text []byte, root hujson.Value, err error) {
	if len(data) > MaxSize {
		return nil, root, fmt.Errorf("the file is larger than the limit of %d MiB", MaxSize>>20)
	}
	text, _, err = transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data)
	if err != nil {
		return nil, root, err
	}
	// hujson wants a line end after a comment, even at the end of the file.
	text = []byte(strings.TrimRight(lineEnds.Replace(string(text)), " \t\n") + "\n")
	if len(text) == 1 {
		return nil, root, errors.New(`the file is empty; the least that it needs is {"msg": {}}`)
	}
	if offset := tooDeep(text); offset >= 0 {
		return nil, root, fmt.Errorf("line %d: values are nested deeper than the limit of %d", lineAt(text, offset), maxDepth)
	}
	root, err = hujson.Parse(text)
	if err != nil {
		return nil, root, errors.New(wire.Printable(clip(strings.TrimPrefix(err.Error(), "hujson: "), 160)))
	}
	return text, root, nil
}

// tooDeep returns the offset at which nesting passes the limit, or -1. hujson
// recurses without a limit, and a stack overflow can't be recovered from.
func tooDeep(text []byte) int {
	depth := 0
	for i := 0; i < len(text); i++ {
		switch text[i] {
		case '{', '[':
			depth++
			if depth > maxDepth {
				return i
			}
		case '}', ']':
			depth--
		case '"':
			for i++; i < len(text) && text[i] != '"'; i++ {
				if text[i] == '\\' {
					i++
				}
			}
		case '/':
			end := "\n"
			if bytes.HasPrefix(text[i:], []byte("/*")) {
				end, i = "*/", i+1
			}
			length := bytes.Index(text[i+1:], []byte(end))
			if length < 0 {
				return -1
			}
			i += length + len(end)
		}
	}
	return -1
}

func lineAt(text []byte, offset int) int { return 1 + bytes.Count(text[:offset], []byte("\n")) }

// clip shortens text from a file for a message.
func clip(text string, most int) string {
	if len(text) <= most {
		return text
	}
	return strings.ToValidUTF8(text[:most], "") + "..."
}
