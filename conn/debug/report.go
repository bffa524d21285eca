package debug

import (
	"net/netip"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/sysfs"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// reportVersion changes only if a field of the JSON is removed or changes meaning.
const reportVersion = 1

// report is the JSON, and the data of the page. docs/telemetry.md introduces it.
type report struct {
	Version  int             `json:"version"`
	Time     time.Time       `json:"time"`
	Reactors []reactorReport `json:"reactors"`
	// Total and States count every connection, and Matched those that pass the filter.
	Total       int               `json:"total"`
	States      map[fsm.State]int `json:"states"`
	Matched     int               `json:"matched"`
	Page        int               `json:"page"`
	Pages       int               `json:"pages"`
	Connections []connection      `json:"connections"`
}

type reactorReport struct {
	Index    int    `json:"index"`
	Provider string `json:"provider"`
	// Status is "running", "stuck" or "closed".
	Status      string       `json:"status"`
	Error       string       `json:"error,omitempty"`
	Connections int          `json:"connections"`
	Devices     []device     `json:"devices,omitempty"`
	Pools       []pool       `json:"pools,omitempty"`
	Listeners   []listener   `json:"listeners,omitempty"`
	FailedDials []failedDial `json:"failed_dials,omitempty"`
	// TransferCount counts the unfinished batches, and Transfers lists the oldest.
	TransferCount int     `json:"transfer_count"`
	Transfers     []batch `json:"transfers,omitempty"`
}

type device struct {
	Name      string          `json:"name"`
	Transport verbs.Transport `json:"transport"`
	Ports     []port          `json:"ports"`
	Unusable  string          `json:"unusable,omitempty"`
	NUMANode  *int            `json:"numa_node,omitempty"`
}

type port struct {
	Number    int               `json:"number"`
	Active    bool              `json:"active"`
	MTU       int               `json:"mtu"`
	Interface string            `json:"interface,omitempty"`
	Addrs     []netip.Addr      `json:"addrs,omitempty"`
	Counters  map[string]uint64 `json:"counters,omitempty"`
}

type pool struct {
	Device     string `json:"device"`
	BufferSize int    `json:"buffer_size"`
	Buffers    int    `json:"buffers"`
	MaxBuffers int    `json:"max_buffers"`
	InUse      int    `json:"in_use"`
	Shortages  uint64 `json:"shortages"`
	Posted     int    `json:"posted"`
	Promised   int    `json:"promised"`
	QPs        int    `json:"qps"`
	CQs        int    `json:"cqs"`
	Regions    int    `json:"regions"`
}

type listener struct {
	Addr           netip.AddrPort `json:"addr"`
	State          string         `json:"state"`
	Connections    int            `json:"connections"`
	Handshakes     int            `json:"handshakes"`
	Accepted       uint64         `json:"accepted"`
	Refused        uint64         `json:"refused"`
	InvalidClients uint64         `json:"invalid_clients"`
	Providers      string         `json:"providers,omitempty"`
}

type failedDial struct {
	At      time.Time `json:"at"`
	Target  string    `json:"target"`
	State   fsm.State `json:"state"`
	Attempt int       `json:"attempt"`
	Error   string    `json:"error"`
}

type batch struct {
	Operation   string    `json:"operation"`
	Region      string    `json:"region"`
	Server      string    `json:"server"`
	State       string    `json:"state"`
	Started     time.Time `json:"started"`
	BytesLanded int64     `json:"bytes_landed"`
	BytesTotal  int64     `json:"bytes_total"`
	Links       int       `json:"links"`
	LinksUp     int       `json:"links_up"`
	Error       string    `json:"error,omitempty"`
}

type connection struct {
	ID               uint64         `json:"id"`
	Reactor          int            `json:"reactor"`
	State            fsm.State      `json:"state"`
	Since            time.Time      `json:"since"`
	Local            netip.AddrPort `json:"local,omitzero"`
	Remote           netip.AddrPort `json:"remote,omitzero"`
	Target           string         `json:"target,omitempty"`
	Device           string         `json:"device,omitempty"`
	Provider         string         `json:"provider,omitempty"`
	Fallback         string         `json:"fallback,omitempty"`
	MadeBy           string         `json:"made_by,omitempty"`
	Pairing          string         `json:"pairing,omitempty"`
	SharedMemory     bool           `json:"shared_memory"`
	TLS              string         `json:"tls,omitempty"`
	Resumable        bool           `json:"resumable"`
	Breaks           uint64         `json:"breaks"`
	SecondsBroken    float64        `json:"seconds_broken"`
	Raw              bool           `json:"raw"`
	Paused           bool           `json:"paused"`
	Attempts         int            `json:"attempts"`
	Credits          int            `json:"credits"`
	Granted          int            `json:"granted"`
	Window           int            `json:"window"`
	CreditStalls     uint64         `json:"credit_stalls"`
	Backlog          int            `json:"backlog"`
	Retained         int            `json:"retained"`
	MessagesSent     uint64         `json:"messages_sent"`
	MessagesReceived uint64         `json:"messages_received"`
	BytesSent        uint64         `json:"bytes_sent"`
	BytesReceived    uint64         `json:"bytes_received"`
	Reads            uint64         `json:"reads"`
	Writes           uint64         `json:"writes"`
	Atomics          uint64         `json:"atomics"`
	BytesRead        uint64         `json:"bytes_read"`
	BytesWritten     uint64         `json:"bytes_written"`
	LastError        string         `json:"last_error,omitempty"`
	Transitions      []transition   `json:"transitions,omitempty"`
}

type transition struct {
	At    time.Time `json:"at"`
	From  fsm.State `json:"from"`
	Event fsm.Event `json:"event"`
	To    fsm.State `json:"to"`
}

func deviceOf(info verbs.DeviceInfo, kernel sysfs.Device) device {
	d := device{Name: info.Name, Transport: info.Transport, Ports: []port{}, Unusable: info.Unusable}
	node, attached := kernel.NUMANode()
	if attached {
		d.NUMANode = &node
	}
	for _, p := range info.Ports {
		d.Ports = append(d.Ports, port{p.Number, p.Active, p.MTU, p.Interface, p.Addrs, kernel.Port(p.Number).Counters()})
	}
	return d
}

func batchOf(t status.Transfer) batch {
	return batch{
		Operation: t.Operation, Region: t.Region, Server: t.Server, State: t.State, Started: t.Started,
		BytesLanded: t.Landed, BytesTotal: t.Total, Links: t.Links, LinksUp: t.LinksUp, Error: textOf(t.Err),
	}
}

func connectionOf(reactor int, s status.Connection) connection {
	c := connection{
		ID: s.Serial, Reactor: reactor, State: s.State, Since: s.Since,
		Local: s.Local, Remote: s.Remote, Target: s.Target, Device: s.Device, Provider: s.Provider, Fallback: s.Fallback,
		MadeBy: s.MadeBy, Pairing: s.Pairing, Raw: s.Raw, SharedMemory: s.SharedMemory, Paused: s.Paused, Attempts: s.Attempts,
		TLS: s.TLS, Resumable: s.Resumable, Breaks: s.Breaks, SecondsBroken: s.TimeBroken.Seconds(),
		Credits: s.Credits, Granted: s.Granted, Window: s.Window, CreditStalls: s.CreditStalls,
		Backlog: s.Backlog, Retained: s.Retained,
		MessagesSent: s.MessagesSent, MessagesReceived: s.MessagesReceived,
		BytesSent: s.BytesSent, BytesReceived: s.BytesReceived, LastError: s.LastError,
		Reads: s.Reads, Writes: s.Writes, Atomics: s.Atomics, BytesRead: s.BytesRead, BytesWritten: s.BytesWritten,
	}
	for _, t := range s.Transitions {
		c.Transitions = append(c.Transitions, transition{t.At, t.From, t.Event, t.To})
	}
	return c
}
