package rdmacm

// list is a queue from which any entry can be removed in constant time. Unlike
// container/list it is typed, and an empty one takes two words.
type list[T any] struct{ first, last *listEntry[T] }

type listEntry[T any] struct {
	value      T
	prev, next *listEntry[T]
}

func (l *list[T]) push(value T) *listEntry[T] {
	entry := &listEntry[T]{value: value, prev: l.last}
	if l.last == nil {
		l.first = entry
	} else {
		l.last.next = entry
	}
	l.last = entry
	return entry
}

func (l *list[T]) remove(entry *listEntry[T]) {
	if entry.prev == nil {
		l.first = entry.next
	} else {
		entry.prev.next = entry.next
	}
	if entry.next == nil {
		l.last = entry.prev
	} else {
		entry.next.prev = entry.prev
	}
}
