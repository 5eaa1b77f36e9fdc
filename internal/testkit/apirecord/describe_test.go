package apirecord

import (
	"fmt"
	"go/types"
	"regexp"
	"slices"
	"strings"
)

// describe lists what programs can rely on in a package, one fact a line. It
// leaves out parameter names, which are no part of that.
func describe(pkg *types.Package) []string {
	d := describer{pkg: pkg}
	for _, name := range pkg.Scope().Names() {
		object := pkg.Scope().Lookup(name)
		if !object.Exported() {
			continue
		}
		switch object := object.(type) {
		case *types.Const:
			d.add("const %s %s = %s", name, d.text(object.Type()), object.Val().ExactString())
		case *types.Var:
			d.add("var %s %s", name, d.text(object.Type()))
		case *types.Func:
			d.add("func %s%s%s", name, d.typeParams(object.Signature().TypeParams()), d.signature(object.Signature()))
		case *types.TypeName:
			d.typeName(object)
		}
	}
	slices.Sort(d.lines)
	return d.lines
}

type describer struct {
	pkg   *types.Package
	lines []string
}

func (d *describer) add(format string, args ...any) {
	d.lines = append(d.lines, fmt.Sprintf(format, args...))
}

func (d *describer) text(t types.Type) string {
	if signature, ok := t.(*types.Signature); ok {
		return "func" + d.signature(signature)
	}
	return types.TypeString(t, func(other *types.Package) string {
		if other == d.pkg {
			return ""
		}
		return other.Name()
	})
}

func (d *describer) tuple(tuple *types.Tuple) []string {
	var texts []string
	for variable := range tuple.Variables() {
		texts = append(texts, d.text(variable.Type()))
	}
	return texts
}

func (d *describer) signature(s *types.Signature) string {
	params := d.tuple(s.Params())
	if last := len(params) - 1; s.Variadic() {
		params[last] = "..." + strings.TrimPrefix(params[last], "[]")
	}
	text := "(" + strings.Join(params, ", ") + ")"
	if s.Results().Len() > 0 {
		text += " (" + strings.Join(d.tuple(s.Results()), ", ") + ")"
	}
	return text
}

func (d *describer) typeParams(list *types.TypeParamList) string {
	if list.Len() == 0 {
		return ""
	}
	var texts []string
	for param := range list.TypeParams() {
		texts = append(texts, param.String()+" "+d.text(param.Constraint()))
	}
	return "[" + strings.Join(texts, ", ") + "]"
}

func (d *describer) typeName(object *types.TypeName) {
	named, ok := object.Type().(*types.Named)
	if !ok {
		d.add("type %s = %s", object.Name(), d.text(types.Unalias(object.Type())))
		return
	}
	name := object.Name() + d.typeParams(named.TypeParams())
	switch shape := named.Underlying().(type) {
	case *types.Struct:
		d.structure(name, shape)
	case *types.Interface: // one line, since a further method breaks implementations
		var methods []string
		for method := range shape.Methods() {
			methods = append(methods, method.Name()+d.signature(method.Signature()))
		}
		d.add("type %s interface { %s }", name, strings.Join(methods, "; "))
	default:
		d.add("type %s %s", name, d.text(shape))
	}
	for receiver, t := range map[string]types.Type{name: named, "*" + name: types.NewPointer(named)} {
		for selection := range types.NewMethodSet(t).Methods() {
			onValue := types.NewMethodSet(named).Lookup(d.pkg, selection.Obj().Name()) != nil
			method, ok := selection.Obj().(*types.Func)
			if ok && method.Exported() && !types.IsInterface(named) && onValue == (receiver == name) {
				d.add("method (%s) %s%s", receiver, method.Name(), d.signature(method.Signature()))
			}
		}
	}
}

// mayGrow matches the structs of settings and reports. A later release may give
// one a slice or a function, so programs can't rely on comparing them.
var mayGrow = regexp.MustCompile(`(Config|Options|Attr|Selector|Geometry|Faults|Stats|Status|Info)$`)

func (d *describer) structure(name string, shape *types.Struct) {
	d.add("type %s struct", name)
	if d.fields(name, shape) && types.Comparable(shape) && !mayGrow.MatchString(name) {
		d.add("type %s is comparable", name)
	}
}

// fields includes those that an unexported embedded struct promotes. It reports
// whether all fields are exported.
func (d *describer) fields(name string, shape *types.Struct) (plain bool) {
	plain = true
	for i := range shape.NumFields() {
		field := shape.Field(i)
		if field.Exported() {
			d.add("%s", strings.TrimSpace(fmt.Sprintf("field %s.%s %s %s", name, field.Name(), d.text(field.Type()), shape.Tag(i))))
			continue
		}
		plain = false
		inner := field.Type()
		if pointer, ok := inner.(*types.Pointer); ok {
			inner = pointer.Elem()
		}
		if promoted, ok := inner.Underlying().(*types.Struct); ok && field.Embedded() {
			d.fields(name, promoted)
		}
	}
	return plain
}
