// Package configfile reads the "msg" block of an application's configuration
// file into a struct. The keys and their types are those of the struct's JSON
// tags, so a new setting needs nothing here.
package configfile

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tailscale/hujson"

	"github.com/goverbs/goverbs/rpc/internal/wire"
)

const (
	maxProblems = 20
	maxQuote    = 60 // bytes of a key or a value in a message
)

// A Problem is a setting with a wrong name, type or value.
type Problem struct {
	Key  string // the path within the block, such as "client.rpc_batch_size"
	Text string
}

// A Schema describes the struct T. Its durations have keys that end in "_us".
type Schema[T any] struct {
	Defaults T
	Check    func(T) []Problem
	NewError func(Problem) error
}

// Parse returns the settings, or the problems in the order of their lines.
func Parse[T any](data []byte, schema Schema[T]) (T, []error) {
	var settings, none T
	text, root, err := parseSyntax(data)
	if err != nil {
		return none, []error{err}
	}
	r := reader{
		text: text, offsets: map[string]int{}, keys: keysOf(reflect.TypeFor[T](), "", nil),
		settings: reflect.ValueOf(&settings).Elem(), defaults: reflect.ValueOf(schema.Defaults), newError: schema.NewError,
	}
	block, err := r.findBlock(root)
	if err != nil {
		return none, []error{err}
	}
	r.readSection(block, "")
	for _, p := range schema.Check(settings) {
		section, _, _ := strings.Cut(p.Key, ".")
		r.report(cmp.Or(r.offsets[p.Key], r.offsets[section]), p.Key, p.Text)
	}
	if len(r.problems) > 0 {
		return none, r.errors()
	}
	return settings, nil
}

// A key is a section or a setting.
type key struct {
	path  string // within the block, such as "client.rpc_batch_size"
	name  string // the last part of that
	index []int  // of its field
}

func keysOf(section reflect.Type, prefix string, index []int) []key {
	var keys []key
	for _, field := range reflect.VisibleFields(section) {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if name == "" || name == "-" {
			continue
		}
		k := key{path: prefix + name, name: name, index: slices.Concat(index, field.Index)}
		keys = append(keys, k)
		if field.Type.Kind() == reflect.Struct {
			keys = append(keys, keysOf(field.Type, k.path+".", k.index)...)
		}
	}
	return keys
}

type placedError struct {
	offset int
	err    error
}

type reader struct {
	text     []byte
	keys     []key
	settings reflect.Value
	defaults reflect.Value
	newError func(Problem) error
	offsets  map[string]int // of each key that the file has, by path
	problems []placedError
	gaveUp   bool // at maxProblems
}

func memberName(m hujson.ObjectMember) string {
	name, _ := m.Name.Value.(hujson.Literal)
	return name.String()
}

// findBlock returns the value of the top-level key "msg".
func (r *reader) findBlock(root hujson.Value) (*hujson.Object, error) {
	object, ok := root.Value.(*hujson.Object)
	if !ok {
		return nil, r.at(root.StartOffset, fmt.Errorf(`the file holds %s; it must hold an object with the key "msg"`, describeValue(root)))
	}
	var found *hujson.ObjectMember
	missing := errors.New(`the file has no top-level key "msg"`)
	for i, m := range object.Members {
		switch name := strings.ToLower(memberName(m)); {
		case name == "msg" && found != nil:
			return nil, r.at(m.Name.StartOffset, fmt.Errorf("msg %s", r.repeated(found.Name.StartOffset)))
		case name == "msg":
			found = &object.Members[i]
		case name == "client" || name == "server" || name == "rdma":
			missing = errors.New(`the file has no top-level key "msg"; client, server and rdma belong inside it`)
		}
	}
	if found == nil {
		for _, m := range object.Members {
			if name := memberName(m); len(name) <= 4 && editDistance(strings.ToLower(name), "msg") == 1 {
				return nil, r.at(m.Name.StartOffset, fmt.Errorf("%w; is %q a misspelling of it?", missing, name))
			}
		}
		return nil, missing
	}
	block, ok := found.Value.Value.(*hujson.Object)
	if !ok {
		return nil, r.at(found.Name.StartOffset, fmt.Errorf("msg is %s; it must be an object", describeValue(found.Value)))
	}
	return block, nil
}

func (r *reader) errors() []error {
	slices.SortStableFunc(r.problems, func(a, b placedError) int { return a.offset - b.offset })
	var errs []error
	for _, p := range r.problems {
		errs = append(errs, r.at(p.offset, p.err))
	}
	if r.gaveUp {
		errs = append(errs, errors.New("too many errors; the rest of the block was not checked"))
	}
	return errs
}

func (r *reader) readSection(section *hujson.Object, prefix string) {
	for _, m := range section.Members {
		name, offset := memberName(m), m.Name.StartOffset
		i := slices.IndexFunc(r.keys, func(k key) bool {
			return strings.EqualFold(k.name, name) && k.path == prefix+k.name
		})
		switch {
		case len(r.problems) >= maxProblems:
			r.gaveUp = true
			return
		case i < 0:
			name = clip(name, maxQuote)
			shown := name
			if name == "" || strings.Contains(name, " ") || wire.Printable(name) != name {
				shown = strconv.Quote(name)
			}
			r.report(offset, prefix+shown, r.unknown(prefix, name))
		case r.offsets[r.keys[i].path] != 0:
			r.report(offset, r.keys[i].path, r.repeated(r.offsets[r.keys[i].path]))
		default:
			r.offsets[r.keys[i].path] = offset
			if problem := r.set(r.keys[i], m.Value); problem != "" {
				r.report(offset, r.keys[i].path, "is "+describeValue(m.Value)+"; "+problem)
			}
		}
	}
}

// set stores a value, or says what is wrong with it.
func (r *reader) set(key key, value hujson.Value) (problem string) {
	field := r.settings.FieldByIndex(key.index)
	literal, _ := value.Value.(hujson.Literal)
	switch kind := value.Value.Kind(); field.Kind() {
	case reflect.Struct:
		section, ok := value.Value.(*hujson.Object)
		if !ok {
			return "it must be an object"
		}
		r.readSection(section, key.path+".")
	case reflect.Bool:
		if kind != 't' && kind != 'f' {
			return "it must be true or false"
		}
		field.SetBool(literal.Bool())
	case reflect.String:
		if kind != '"' {
			return "it must be a string"
		}
		field.SetString(literal.String())
	default:
		return r.setNumber(key, field, literal)
	}
	return ""
}

func (r *reader) setNumber(key key, field reflect.Value, literal hujson.Literal) (problem string) {
	unit, want := int64(1), "it must be a whole number"
	if strings.HasSuffix(key.name, "_us") {
		unit, want = int64(time.Microsecond), want+" of microseconds"
	}
	if literal.Kind() != '0' {
		return want
	}
	// Generators write 1e6 and 1024.0 for whole numbers.
	number, err := strconv.ParseFloat(string(literal), 64)
	switch {
	case err != nil || math.Abs(number) >= 1<<53:
		return "that is far out of range"
	case number != math.Trunc(number):
		return want
	case field.Kind() == reflect.Pointer:
		field.Set(reflect.ValueOf(new(int(number))))
		return ""
	case field.Kind() == reflect.Uint8:
		if number < 0 || number > math.MaxUint8 {
			return "it must be from 0 to 255"
		}
		field.SetUint(uint64(number))
		return ""
	case number == 0 && key.path == "rdma.spin_us":
		number = -1 // never, which is what a file means by it
	case number == 0:
		// The struct would take this for "the default", where the writer may
		// have meant "none" or "no limit".
		if standard := r.defaults.FieldByIndex(key.index).Int(); standard != 0 {
			return fmt.Sprintf("it must be positive, or left out for the default of %d", standard/unit)
		}
	}
	field.SetInt(int64(number) * unit)
	return ""
}

// unknown describes a key that its section lacks, with the nearest that exists.
func (r *reader) unknown(prefix, name string) string {
	name = strings.ToLower(name)
	distance := func(k key) int {
		d := min(editDistance(name, k.name), editDistance(name, k.path))
		if len(name) > 3 && strings.Contains(k.name, name) {
			d = min(d, 3) // a part was left out
		}
		if k.path == prefix+k.name {
			return 2 * d
		}
		return 2*d + 1
	}
	nearest := slices.MinFunc(r.keys, func(a, b key) int { return distance(a) - distance(b) })
	switch {
	case nearest.path == prefix+nearest.name:
		return "is unknown; the nearest key is " + nearest.name
	case nearest.name == name:
		return "is in the wrong place; it belongs at msg." + nearest.path
	}
	return "is unknown; the nearest key is msg." + nearest.path
}

func (r *reader) repeated(first int) string {
	return fmt.Sprintf("is given twice, first on line %d", lineAt(r.text, first))
}

func (r *reader) report(offset int, path, problem string) {
	r.problems = append(r.problems, placedError{offset, r.newError(Problem{path, clip(problem, 240)})})
}

func (r *reader) at(offset int, err error) error {
	return fmt.Errorf("line %d: %w", lineAt(r.text, offset), err)
}

func describeValue(v hujson.Value) string {
	literal, ok := v.Value.(hujson.Literal)
	switch kind := v.Value.Kind(); {
	case kind == '"':
		return "the string " + strconv.Quote(clip(literal.String(), maxQuote))
	case ok:
		return clip(string(literal), maxQuote)
	case kind == '[':
		return "an array"
	}
	return "an object"
}

// editDistance counts the insertions, deletions, changes and swaps of
// neighbours that turn a into b.
func editDistance(a, b string) int {
	d := make([][]int, len(a)+1)
	for i := range d {
		d[i] = make([]int, len(b)+1)
		for j := range d[i] {
			switch {
			case i == 0 || j == 0:
				d[i][j] = i + j
			case a[i-1] == b[j-1]:
				d[i][j] = d[i-1][j-1]
			case i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1]:
				d[i][j] = 1 + min(d[i-1][j], d[i][j-1], d[i-2][j-2])
			default:
				d[i][j] = 1 + min(d[i-1][j], d[i][j-1], d[i-1][j-1])
			}
		}
	}
	return d[len(a)][len(b)]
}
