package connectx

import "github.com/goverbs/goverbs/internal/sim/connectx/ifc"

// A table gives numbers to the objects of one kind. It goes round its range, so
// a stale number names nothing for a long time.
type table[T any] struct {
	kind               string
	items              map[uint32]T
	first, limit, next uint32
}

func newTable[T any](kind string, first, limit uint32) table[T] {
	return table[T]{kind: kind, items: map[uint32]T{}, first: first, limit: limit, next: first}
}

// Nearly all commands have the number of their object in the same place.
var (
	numberIn  = ifc.DestroyQPInQPN
	numberOut = ifc.CreateQPOutQPN
)

// add numbers an item, and puts the number in a command's output too.
func (t *table[T]) add(item T, out []byte) (uint32, error) {
	if len(t.items) == int(t.limit-t.first) {
		return 0, refuse(ifc.StatusLimErr, "every %s is taken", t.kind)
	}
	for {
		number := t.next
		t.next = t.first + (number+1-t.first)%(t.limit-t.first)
		if _, taken := t.items[number]; !taken {
			t.items[number] = item
			numberOut.Set32(out, number)
			return number, nil
		}
	}
}

func (t *table[T]) find(number uint32) (T, error) {
	item, ok := t.items[number]
	if !ok {
		return item, refuse(ifc.StatusBadResErr, "there is no %s %#x", t.kind, number)
	}
	return item, nil
}

func (t *table[T]) check(number uint32) error {
	_, err := t.find(number)
	return err
}

// remove forgets the item that a command's input names.
func (t *table[T]) remove(in []byte) error {
	number := numberIn.Get32(in)
	err := t.check(number)
	delete(t.items, number)
	return err
}

func allocate(t *table[struct{}], out []byte) error {
	_, err := t.add(struct{}{}, out)
	return err
}
