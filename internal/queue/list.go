package queue

// List is a doubly linked list whose links lie in its members, so that no change
// allocates. The zero value is empty.
type List[T any] struct {
	first, last *Link[T]
	len         int
}

// Link is a place in one List at most.
type Link[T any] struct {
	prev, next *Link[T]
	value      *T // nil unless it is in a list
}

// Listed reports whether the link is in a list.
func (k *Link[T]) Listed() bool { return k.value != nil }

// Len returns the number of members.
func (l *List[T]) Len() int { return l.len }

// First returns the oldest member, or nil.
func (l *List[T]) First() *T {
	if l.first == nil {
		return nil
	}
	return l.first.value
}

// Add appends value by its link, unless that is listed.
func (l *List[T]) Add(value *T, k *Link[T]) {
	if k.Listed() {
		return
	}
	k.prev, k.value = l.last, value
	if l.last == nil {
		l.first = k
	} else {
		l.last.next = k
	}
	l.last = k
	l.len++
}

// Remove takes out a link that is in this list or in none.
func (l *List[T]) Remove(k *Link[T]) {
	if !k.Listed() {
		return
	}
	if k.prev == nil {
		l.first = k.next
	} else {
		k.prev.next = k.next
	}
	if k.next == nil {
		l.last = k.prev
	} else {
		k.next.prev = k.prev
	}
	*k = Link[T]{}
	l.len--
}

// Take removes and returns the oldest member, or returns nil.
func (l *List[T]) Take() *T {
	value := l.First()
	if value != nil {
		l.Remove(l.first)
	}
	return value
}

// All yields the members, oldest first. The one that is yielded may be removed.
func (l *List[T]) All(yield func(*T) bool) {
	for k := l.first; k != nil; {
		next := k.next
		if !yield(k.value) {
			return
		}
		k = next
	}
}
