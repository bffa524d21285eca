package main

import (
	"strings"
	"testing"
)

func TestOnlyTheErrorCountersThatRoseAreExplained(t *testing.T) {
	before := counters{"out_of_sequence": 5, "packet_seq_err": 0, "symbol_error": 9, "link_downed": 3, "port_xmit_data": 1, "req_remote_access_errors": 0}
	// One has been reset, one counts traffic, and one is new.
	after := counters{
		"out_of_sequence": 8, "packet_seq_err": 2, "symbol_error": 9, "link_downed": 0, "port_xmit_data": 900, "req_remote_access_errors": 1,
		"out_of_buffer": 4,
	}
	rows := explainCounters("the port", before, after)
	if len(rows) != 2 || rows[0].Status != statusWarn || rows[1].Status != statusOK || !strings.Contains(rows[0].Advice, "-traffic-class") ||
		rows[0].Detail != "the port counted packets lost or out of order: out_of_sequence +3, packet_seq_err +2" {
		t.Errorf("got %v", rows)
	}
	rows = explainCounters("the port", after, after)
	if len(rows) != 1 || rows[0].Detail != "the port counted no errors" {
		t.Errorf("got %v", rows)
	}
	rows = explainCounters("the port", before, nil)
	if len(rows) > 0 {
		t.Errorf("without a second reading: %v", rows)
	}
}

func TestTrafficClassFlag(t *testing.T) {
	t.Setenv("RDMAREACTOR_TRAFFIC_CLASS", "32")
	for args, want := range map[string]uint8{"": 32, "-traffic-class 0106": 106, "server -addr :1 -traffic-class 0x68": 104} {
		s, err := parse(strings.Fields(args))
		if err != nil || s.reactor.TypeOfService != want {
			t.Errorf("%q gives %d, %v", args, s.reactor.TypeOfService, err)
		}
	}
	for class, advice := range map[string]string{"256": "four times the DSCP", "0": "use 1 to 255"} {
		_, err := parse([]string{"-traffic-class", class})
		if err == nil || !strings.Contains(err.Error(), advice) {
			t.Errorf("%s gives %v", class, err)
		}
	}
}
