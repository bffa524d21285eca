package main

import (
	"bytes"

	"github.com/rdmareactor/rdmareactor/conn"
)

// entryCost is charged beside a key and its value, so that tiny ones are bounded too.
const entryCost = 128

// value is what one put stored. Its bytes never change.
type value struct {
	bytes []byte
	// region is nil for a small value. Its key is no secret: any client may get
	// any value.
	region *conn.Region
	cost   int
	// refs counts the store, while the value is current, and the leases.
	refs int
}

// store maps keys to values, within a limit on their memory.
type store struct {
	values      map[string]*value
	used, limit int
}

func (s *store) put(key string, data []byte) error {
	v := &value{cost: entryCost + len(key) + len(data), refs: 1}
	room := s.limit - s.used
	if old := s.values[key]; old != nil && old.refs == 1 {
		room += old.cost
	}
	if v.cost > room {
		return errFull
	}
	if v.bytes = bytes.Clone(data); len(data) >= largeValue {
		var err error
		if v.region, err = conn.Register(v.bytes, conn.RemoteRead); err != nil {
			return err
		}
	}
	s.delete(key)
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
	if v.refs--; v.refs > 0 {
		return
	}
	s.used -= v.cost
	if v.region != nil {
		_ = v.region.Close()
	}
}
