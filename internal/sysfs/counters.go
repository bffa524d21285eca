package sysfs

import (
	"slices"
	"strconv"
)

// Counters returns the port's counters of traffic and of each [Trouble], by the kernel's
// names. They count for every process, and may be some milliseconds old.
func (p Port) Counters() map[string]uint64 {
	values := map[string]uint64{}
	for _, folder := range []string{"counters", "hw_counters"} {
		for _, name := range list(p.folder, folder) {
			// Each read can be a command to the firmware, and the other files are not all counters.
			if TroubleOf(name) == "" && !slices.Contains(traffic, name) {
				continue
			}
			// A counter that the hardware lacks reads "N/A", or fails.
			value, err := strconv.ParseUint(read(p.folder, folder, name), 10, 64)
			if err == nil {
				values[name] = value
			}
		}
	}
	return values
}

var traffic = []string{
	"port_xmit_data", "port_rcv_data", "port_xmit_packets", "port_rcv_packets", "port_xmit_wait",
	"tx_bytes", "rx_bytes", "tx_pkts", "rx_pkts", "sent_pkts", "rcvd_pkts",
}

// Trouble is a kind of event that a healthy port rarely counts. Its text is a noun phrase.
type Trouble string

// The kinds.
const (
	LinkErrors     Trouble = "errors on the link"
	Drops          Trouble = "packets that this port dropped"
	OutOfOrder     Trouble = "packets lost or out of order"
	Timeouts       Trouble = "packets sent again for want of an answer"
	RetriesSpent   Trouble = "connections that ran out of retries"
	NoReceive      Trouble = "messages that found no receive"
	Congestion     Trouble = "congestion in the network"
	FailedRequests Trouble = "requests that failed or were refused"
)

// troubles has the names of the standard counters, and those of mlx5, bnxt_re, irdma and
// Soft-RoCE. It leaves out flushed requests, which every close can cause.
var troubles = map[Trouble][]string{
	LinkErrors: {
		"symbol_error", "link_error_recovery", "link_downed", "port_rcv_errors", "port_rcv_remote_physical_errors",
		"local_link_integrity_errors", "rx_icrc_encapsulated",
	},
	Drops: {
		"port_xmit_discards", "port_xmit_constraint_errors", "port_rcv_constraint_errors", "excessive_buffer_overrun_errors",
		"rx_roce_discards", "tx_roce_discards", "ip4InDiscards", "ip6InDiscards", "send_err",
	},
	OutOfOrder: {
		"out_of_sequence", "packet_seq_err", "implied_nak_seq_err", "seq_err_naks_rcvd", "oos_drop_count",
		"out_of_seq_request", "rcvd_seq_err",
	},
	Timeouts: {
		"local_ack_timeout_err", "duplicate_request", "roce_adp_retrans", "to_retransmits", "dup_req", "RetransSegs",
		"completer_retry_err",
	},
	RetriesSpent: {"req_transport_retries_exceeded", "req_rnr_retries_exceeded", "max_retry_exceeded", "retry_exceeded_err", "retry_rnr_exceeded_err"},
	NoReceive:    {"out_of_buffer", "rnr_nak_retry_err", "rnr_naks_rcvd", "res_oob_drop_count", "rcvd_rnr_err", "send_rnr_err"},
	Congestion:   {"np_ecn_marked_roce_packets", "np_cnp_sent", "rp_cnp_handled", "rx_ecn_marked_pkts", "rx_cnp_pkts", "cnpSent", "cnpHandled", "RxECNMrkd"},
	FailedRequests: {
		"req_remote_access_errors", "resp_remote_access_errors", "req_remote_invalid_request", "resp_local_length_error",
		"remote_access_err", "remote_invalid_req_err", "remote_op_err", "local_protection_err",
	},
}

// TroubleOf returns what a counter counts, or nothing if that is unknown or no trouble.
func TroubleOf(counter string) Trouble {
	for trouble, names := range troubles {
		if slices.Contains(names, counter) {
			return trouble
		}
	}
	return ""
}
