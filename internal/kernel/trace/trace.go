// Package trace reports the commands that this process sends to the kernel.
package trace

import (
	"fmt"
	"reflect"
	"strings"
	"sync/atomic"
)

var tracer atomic.Pointer[func(line string)]

// Set has trace called with a line for every kernel command of the
// process, except doorbells and arming. Nil turns that off.
func Set(trace func(line string)) {
	if trace == nil {
		tracer.Store(nil)
		return
	}
	tracer.Store(&trace)
}

// Command reports a command, if tracing is on. Structs among values are printed
// by field name, without the fields that are zero.
func Command(name string, err error, values ...any) {
	trace := tracer.Load()
	if trace == nil {
		return
	}
	var line strings.Builder
	line.WriteString(name)
	for _, value := range values {
		if text := describe("", reflect.ValueOf(value)); text != "{}" {
			line.WriteString(" " + text)
		}
	}
	if err != nil {
		fmt.Fprintf(&line, " = %v", err)
	} else {
		line.WriteString(" = ok")
	}
	(*trace)(line.String())
}
