// Package pool shares what a server or a client has only so much of: budgets,
// slabs of registered memory, and fair semaphores.
package pool

// A Queue is a FIFO that stops allocating once it has grown to its use.
type Queue[T any] struct {
	items    []T // a power of two of them
	first, n int
}

// Len returns the number of items.
func (q *Queue[T]) Len() int { return q.n }

// At returns the item that has i others before it.
func (q *Queue[T]) At(i int) *T { return &q.items[(q.first+i)&(len(q.items)-1)] }

// Push adds an item at the end.
func (q *Queue[T]) Push(item T) {
	if q.n == len(q.items) {
		q.grow()
	}
	*q.At(q.n) = item
	q.n++
}

func (q *Queue[T]) grow() {
	grown := make([]T, max(2, 2*q.n))
	n := copy(grown, q.items[q.first:])
	copy(grown[n:], q.items[:q.first])
	q.items, q.first = grown, 0
}

// Pop takes the first item.
func (q *Queue[T]) Pop() T {
	var zero T
	slot := q.At(0)
	item := *slot
	*slot = zero
	q.first = (q.first + 1) & (len(q.items) - 1)
	q.n--
	return item
}

// DeleteFunc removes the unwanted items, and keeps the order of the others.
func (q *Queue[T]) DeleteFunc(unwanted func(T) bool) {
	for range q.n {
		item := q.Pop()
		if !unwanted(item) {
			q.Push(item)
		}
	}
}

// Trim frees the memory of an empty queue.
func (q *Queue[T]) Trim() {
	if q.n == 0 {
		*q = Queue[T]{}
	}
}
