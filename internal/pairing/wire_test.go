package pairing

import (
	"bytes"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/tcpport"
	"github.com/rdmareactor/rdmareactor/verbs"
)

func roce(device, gid string, speed int) verbs.PortAddress {
	return verbs.PortAddress{Device: device, Port: 1, Kind: verbs.AddressRoCEv2, GID: netip.MustParseAddr(gid), MTU: 1024, Speed: speed}
}

func TestAnOfferOfAnotherVersionNamesBoth(t *testing.T) {
	_, err := parseOffer([]byte(magic + "\x07"))
	if err == nil || !strings.Contains(err.Error(), "version 7") || !strings.Contains(err.Error(), "version 1") {
		t.Errorf("got %v", err)
	}
}

func TestAPeerCannotNameAGroupOrOurselves(t *testing.T) {
	lid := func(n uint16) verbs.PortAddress {
		return verbs.PortAddress{Kind: verbs.AddressInfiniBand, GID: netip.MustParseAddr("fe80::1"), LID: n, MTU: 4096}
	}
	for _, a := range []verbs.PortAddress{roce("", "224.0.0.1", 1), roce("", "255.255.255.255", 1), roce("", "ff02::1", 1), roce("", "127.0.0.1", 1), roce("", "::", 1), lid(0), lid(0xc001)} {
		_, err := parseAddresses(encodeAddresses([]verbs.PortAddress{a}))
		if err == nil {
			t.Errorf("%v was taken", a)
		}
	}
	_, err := parseAddresses(encodeAddresses([]verbs.PortAddress{lid(7), roce("", "192.0.2.1", 1)}))
	if err != nil {
		t.Error(err)
	}
}

func FuzzOffer(f *testing.F) {
	f.Add(encodeOffer(netip.MustParseAddrPort("192.0.2.1:7471")))
	f.Add(encodeOffer(netip.MustParseAddrPort("[2001:db8::1]:7471")))
	f.Fuzz(func(t *testing.T, data []byte) {
		claimed, err := parseOffer(data)
		if err == nil && (!IsOffer(data) || !bytes.HasPrefix(data, encodeOffer(claimed))) {
			t.Errorf("%q was read as %v", data, claimed)
		}
	})
}

// parser checks what the parsers of a socket's messages let through.
type parser struct {
	*testing.T
	own []verbs.PortAddress
}

func (p parser) handle(_ kind, body []byte) error {
	if len(body) > maxBody {
		p.Errorf("a body has %d bytes", len(body))
	}
	all, err := parseAddresses(body)
	if err == nil {
		ranked, pairs := rank(p.own, all)
		if len(all) > maxAddresses || pairs > len(ranked) || len(choose(ranked, 0)) > maxProbes {
			p.Errorf("%d addresses give %d paths on %d pairs", len(all), len(ranked), pairs)
		}
	}
	probe, route, err := parseTry(body, p.own)
	if err == nil && (probe.Probe >= maxProbes || !slices.Contains(p.own, route.local) || route.mtu > route.local.MTU || route.remote.GID.IsMulticast()) {
		p.Errorf("probe %d was taken on %v", probe.Probe, route)
	}
	return nil
}

func (parser) ended(error) {}

// idleSocket is one that the test feeds by hand.
type idleSocket struct{ tcpport.Socket }

func (idleSocket) Close() {}

func FuzzMessages(f *testing.F) {
	own := []verbs.PortAddress{roce("a", "192.0.2.1", 100), roce("a", "fe80::1", 100), roce("b", "2001:db8::1", 25)}
	f.Add(frame(kindAddresses, encodeAddresses(own)), uint8(7))
	f.Add(frame(kindTry, appendFields(nil, try{MTU: 1024, From: encodeAddress(own[0], 1), QP: queuePair{17, 1}})), uint8(0))
	f.Fuzz(func(t *testing.T, stream []byte, segment uint8) {
		c := &channel{socket: idleSocket{}, handler: parser{t, own}}
		for part := range slices.Chunk(stream, int(segment)+1) {
			if c.socket == nil {
				return
			}
			c.Received(part)
			if len(c.partial) >= headerSize+maxBody {
				t.Fatalf("the channel holds %d bytes", len(c.partial))
			}
		}
	})
}
