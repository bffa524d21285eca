// Command tracesvg draws the -trace file of examples/echo, for docs/trace.svg:
//
//	go run ./examples/echo -trace /tmp/trace.json
//	go run ./examples/internal/tracesvg </tmp/trace.json >docs/trace.svg
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/rdmareactor/rdmareactor/examples/internal/waterfall"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
)

func main() {
	cmdline.Main("tracesvg", func(context.Context, []string) error {
		spans, err := read(os.Stdin)
		if err != nil {
			return fmt.Errorf("reading the trace: %w", err)
		}
		sections := waterfall.Arrange(spans)
		if len(sections) == 0 {
			return errors.New("the trace has no rdma.connect span")
		}
		_, err = fmt.Print(waterfall.SVG(sections))
		return err
	})
}

func read(in io.Reader) (spans []waterfall.Span, err error) {
	for decoder := json.NewDecoder(in); decoder.More(); {
		var s struct {
			Name                string
			SpanContext, Parent struct{ SpanID string }
			StartTime, EndTime  time.Time
		}
		err := decoder.Decode(&s)
		if err != nil {
			return nil, err
		}
		spans = append(spans, waterfall.Span{Name: s.Name, ID: s.SpanContext.SpanID, Parent: s.Parent.SpanID, Start: s.StartTime, End: s.EndTime})
	}
	return spans, nil
}
