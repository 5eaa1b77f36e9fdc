package ioctl

import (
	"fmt"
	"strings"
	"sync/atomic"
)

var tracer atomic.Pointer[func(line string)]

// SetTrace has trace called with a line for every kernel command of the
// process, except doorbells and arming. Nil turns that off.
func SetTrace(trace func(line string)) {
	if trace == nil {
		tracer.Store(nil)
		return
	}
	tracer.Store(&trace)
}

// Trace reports a command, if tracing is on. Each of values is printed with
// its field names.
func Trace(name string, err error, values ...any) {
	trace := tracer.Load()
	if trace == nil {
		return
	}
	var line strings.Builder
	line.WriteString(name)
	for _, value := range values {
		fmt.Fprintf(&line, " %+v", value)
	}
	if err != nil {
		fmt.Fprintf(&line, " = %v", err)
	} else {
		line.WriteString(" = ok")
	}
	(*trace)(line.String())
}
