//go:build linux

package verbstest_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

func ExampleFaulty() {
	faulty := verbstest.NewFaulty(iwarp.Provider{}, 1)
	r, err := reactor.New(reactor.Config{Provider: faulty})
	if err != nil {
		log.Panic(err)
	}
	defer r.Close()
	ln, err := conn.Listen(r, "127.0.0.1:0", conn.Config{})
	if err != nil {
		log.Panic(err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	err = faulty.Set(verbstest.Faults{Calls: 1})
	if err != nil {
		log.Panic(err)
	}
	_, err = conn.Dial(ctx, r, ln.Addr().String(), conn.Config{NoRetry: true})
	fmt.Println("when every call fails:", errors.Is(err, verbstest.ErrInjected))

	shaky := verbstest.Chances{Delay: 0.3, Duplicate: 0.3}
	err = faulty.Set(verbstest.Faults{Calls: 0.02, Events: shaky})
	if err != nil {
		log.Panic(err)
	}
	_, err = conn.Dial(ctx, r, ln.Addr().String(), conn.Config{})
	fmt.Println("with retries:", err)
	// Output:
	// when every call fails: true
	// with retries: <nil>
}
