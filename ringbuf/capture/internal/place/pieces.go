package place

import "slices"

// A span is the bytes of a place from one offset up to another.
type span struct{ from, to int }

// pieces lists what has arrived of one place, in ascending order. No two touch.
type pieces []span

// firstEndingAfter returns the index of the first span that ends after offset.
func (p pieces) firstEndingAfter(offset int) int {
	i := len(p)
	for i > 0 && p[i-1].to > offset {
		i--
	}
	return i
}

func (p pieces) overlap(offset, length int) bool {
	i := p.firstEndingAfter(offset)
	return i < len(p) && p[i].from < offset+length
}

// add records a piece that overlaps none.
func (p *pieces) add(offset, length int) {
	list, added := *p, span{offset, offset + length}
	next := list.firstEndingAfter(offset)
	first := next
	if first > 0 && list[first-1].to == added.from {
		first--
		added.from = list[first].from
	}
	if next < len(list) && list[next].from == added.to {
		added.to = list[next].to
		next++
	}
	*p = slices.Replace(list, first, next, added)
}
