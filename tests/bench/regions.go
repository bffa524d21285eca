//go:build linux

package main

import (
	"context"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
)

var regionRows = []row{
	{name: "transfer-open", unit: microseconds, peerName: "one Open after another",
		ours: job{Kind: "open", Size: mib, Width: 400}, peer: instead(func(j *job) { j.Unbatched = true })},
}

func (j job) regionNames() (names []string) {
	for i := range j.Width {
		names = append(names, fmt.Sprintf("model/layer.%d.weight", i))
	}
	return names
}

func serveRegions(j job) (string, error) {
	server, err := j.transferServer()
	if err != nil {
		return "", err
	}
	for _, name := range j.regionNames() {
		_, err = server.Publish(name, make([]byte, j.Size), transfer.RegionConfig{Access: conn.RemoteRead})
		if err != nil {
			return "", err
		}
	}
	return server.Addrs()[0].String(), nil
}

// driveOpens times the opening of all the regions, and not their closing.
func driveOpens(j job) (outcome, error) {
	ctx := context.Background()
	client, err := j.transferClient(ctx)
	if err != nil {
		return outcome{}, err
	}
	names := j.regionNames()
	var opening time.Duration
	start, rounds := j.stopwatch(), 0
	for ; time.Since(start.at) < j.Length; rounds++ {
		began := time.Now()
		all, err := j.openAll(ctx, client, names)
		if err != nil {
			return outcome{}, err
		}
		opening += time.Since(began)
		for _, remote := range all {
			_ = remote.Close()
		}
		// Its answer shows that the server has seen the others closed.
		last, err := client.Open(ctx, names[0])
		if err != nil {
			return outcome{}, err
		}
		_ = last.Close()
	}
	got := start.outcome(rounds)
	got.PerSecond = float64(rounds) / opening.Seconds()
	return got, nil
}

// openAll also builds against a release that has no OpenAll.
func (j job) openAll(ctx context.Context, client *transfer.Client, names []string) (all []*transfer.Remote, err error) {
	batching, ok := any(client).(interface {
		OpenAll(context.Context, []string) ([]*transfer.Remote, error)
	})
	if ok && !j.Unbatched {
		return batching.OpenAll(ctx, names)
	}
	all = make([]*transfer.Remote, len(names))
	for i := 0; i < len(names) && err == nil; i++ {
		all[i], err = client.Open(ctx, names[i])
	}
	return all, err
}
