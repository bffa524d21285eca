package main

import "github.com/rdmareactor/rdmareactor/conn"

// entryCost is charged beside a key and its value, so that tiny ones are bounded too.
const entryCost = 128

// value is what one put stored. Its bytes never change.
type value struct {
	bytes []byte
	// region is nil for a small value. No peer has a key to it.
	region *conn.Region
	cost   int
	// refs counts the store, while the value is current, and the gets that are sending it.
	refs int
}

// store maps keys to values, within a limit on their memory.
type store struct {
	values      map[string]*value
	used, limit int
}

func (s *store) fits(key string, size int) bool {
	room, old := s.limit-s.used, s.values[key]
	if old != nil && old.refs == 1 {
		room += old.cost
	}
	return entryCost+len(key)+size <= room
}

// put keeps the bytes, and their region if they have one.
func (s *store) put(key string, bytes []byte, region *conn.Region) error {
	if !s.fits(key, len(bytes)) {
		return errFull
	}
	s.delete(key)
	v := &value{bytes: bytes, region: region, cost: entryCost + len(key) + len(bytes), refs: 1}
	s.values[key] = v
	s.used += v.cost
	return nil
}

func (s *store) delete(key string) (found bool) {
	v, found := s.values[key]
	if found {
		delete(s.values, key)
		s.drop(v)
	}
	return found
}

// drop frees a value when nothing refers to it any more.
func (s *store) drop(v *value) {
	v.refs--
	if v.refs > 0 {
		return
	}
	s.used -= v.cost
	if v.region != nil {
		_ = v.region.Close()
	}
}
