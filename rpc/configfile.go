package rpc

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/tailscale/hujson"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	maxConfigSize  = 4 << 20
	maxConfigDepth = 1000
)

// LoadConfig reads the "msg" block of an application's configuration file, as
// [ParseConfig] does. Its errors name the file.
func LoadConfig(path string) (Config, error) {
	file, err := os.Open(path)
	if err != nil {
		return Config{}, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxConfigSize+1))
	if err != nil {
		return Config{}, err
	}
	cfg, problems := parseConfig(data)
	for i, problem := range problems {
		problems[i] = fmt.Errorf("%s: %w", printable(path), problem)
	}
	return cfg, errors.Join(problems...)
}

// ParseConfig reads the "msg" block from the text of an application's
// configuration file: a JSON object of up to 4 MiB, which may have comments and
// trailing commas. Other top-level keys are left alone, and settings that the
// block leaves out stay zero.
//
// Each unknown or repeated key, wrong type and senseless value is a
// [*ConfigError], wrapped with its line and joined by [errors.Join].
func ParseConfig(data []byte) (Config, error) {
	cfg, problems := parseConfig(data)
	return cfg, errors.Join(problems...)
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

func parseConfig(data []byte) (Config, []error) {
	text, root, err := parseConfigSyntax(data)
	if err != nil {
		return Config{}, []error{err}
	}
	r := configReader{text: text, offsets: map[string]int{}}
	block, err := r.findBlock(root)
	if err != nil {
		return Config{}, []error{err}
	}
	return r.read(block)
}

func parseConfigSyntax(data []byte) (text []byte, root hujson.Value, err error) {
	if len(data) > maxConfigSize {
		return nil, root, fmt.Errorf("the file is larger than the limit of %d MiB", maxConfigSize>>20)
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
		return nil, root, fmt.Errorf("line %d: values are nested deeper than the limit of %d", lineAt(text, offset), maxConfigDepth)
	}
	if root, err = hujson.Parse(text); err != nil {
		return nil, root, errors.New(printable(clip(strings.TrimPrefix(err.Error(), "hujson: "), 160)))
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
			if depth++; depth > maxConfigDepth {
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
