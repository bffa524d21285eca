package main

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	maxName = 32
	// maxMessage holds the longest name and address, however they are escaped.
	maxMessage = 512
)

// identity tells one run of a node from all others. A node that restarts has a new
// ID, so nothing that is left of its former self stands in its way.
type identity struct {
	ID   uint64         `json:"id"`
	Name string         `json:"name"`
	Addr netip.AddrPort `json:"addr"`
}

func (i identity) String() string { return fmt.Sprintf("%s#%04x", i.Name, i.ID>>48) }

// message is a hello, or with a Count an update. Count stands for what a real
// node would spread, such as its load: each makes the earlier ones worthless.
type message struct {
	identity
	Count uint64 `json:"count,omitempty"`
}

func (m message) encode() []byte {
	// Numbers, text and an address cannot fail to encode.
	b, _ := json.Marshal(m)
	return b
}

// decode reports false for all that no node would send. Anyone can send to a group.
func decode(b []byte) (m message, ok bool) {
	err := json.Unmarshal(b, &m)
	ip := m.Addr.Addr()
	return m, err == nil && validName(m.Name) && m.Addr.Port() != 0 && !ip.IsUnspecified() && !ip.IsMulticast() && printable(ip.Zone())
}

func validName(name string) bool { return name != "" && len(name) <= maxName && printable(name) }

// printable keeps a peer from forging lines or steering the terminal.
func printable(text string) bool {
	return utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) })
}

// introduction is a dial's private data: who calls, and whom.
func introduction(from, to uint64) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, from), to)
}

func readIntroduction(b []byte) (from, to uint64, ok bool) {
	if len(b) != 16 {
		return 0, 0, false
	}
	return binary.BigEndian.Uint64(b), binary.BigEndian.Uint64(b[8:]), true
}
