package main

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/debug"
	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// drainLimit is how long clients get to close after a signal.
const drainLimit = 10 * time.Second

// listen starts the whole server. A connection delivers a message only while it
// has room for an answer, so this neither drops one nor buffers without bound.
// Send fails only once the connection is closing, which the client is told.
func listen(r *reactor.Reactor, addr string, resume time.Duration) (*conn.Listener, error) {
	return conn.Listen(r, addr, conn.Config{
		Resume:    resume,
		OnMessage: func(c *conn.Conn, m conn.Message) { _ = c.Send(m.Bytes()) },
	})
}

func runServer(ctx context.Context, args []string) error {
	flags, options := cli.NewFlags("echo server", usage)
	addr := flags.String("addr", defaultAddr, "listen on `HOST:PORT`; no host means every device, and port 0 a free one")
	debugAddr := flags.String("debug", "", "serve the status page over HTTP on `HOST:PORT`")
	resume := flags.Duration("resume", 0, resumeUsage)
	err := cmdline.Parse(flags, args)
	if err != nil {
		return err
	}
	if *resume < 0 {
		return cmdline.Usagef("-resume is %v; it cannot be negative", *resume)
	}
	return options.Run(ctx, func(r *reactor.Reactor) error {
		var page net.Listener
		if *debugAddr != "" {
			var err error
			page, err = net.Listen("tcp", *debugAddr)
			if err != nil {
				return fmt.Errorf("-debug: %w", err)
			}
			web := &http.Server{Handler: debug.Handler(r), ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute}
			defer web.Close()
			go func() { _ = web.Serve(page) }()
		}
		ln, err := listen(r, *addr, *resume)
		if err != nil {
			return err
		}
		fmt.Println("listening on", ln.Addr())
		if page != nil {
			fmt.Printf("status page at http://%v/\n", page.Addr())
		}
		<-ctx.Done()
		return drain(ln)
	})
}

func drain(ln *conn.Listener) error {
	ctx, cancel := context.WithTimeout(context.Background(), drainLimit)
	defer cancel()
	err := ln.Shutdown(ctx)
	if err != nil {
		return fmt.Errorf("aborted the clients that had not closed after %v: %w", drainLimit, err)
	}
	return nil
}
