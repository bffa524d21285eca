package conn_test

import (
	"errors"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
)

func TestAHeldSliceKeepsItsRegion(t *testing.T) {
	region, err := conn.Register([]byte("abcdef"), 0)
	if err != nil {
		t.Fatal(err)
	}
	part := region.Slice(1, 4).Sub(2, 2)
	release, err := part.Hold(0)
	if err != nil || string(part.Bytes()) != "de" {
		t.Fatalf("got %q, %v", part.Bytes(), err)
	}
	_, unwritable := part.Hold(conn.LocalWrite)
	_, outside := region.Slice(5, 2).Hold(0)
	_ = region.Close()
	_, closed := part.Hold(0)
	for _, err := range []error{unwritable, outside, closed} {
		if !errors.Is(err, conn.ErrInvalid) {
			t.Errorf("got %v", err)
		}
	}
	select {
	case <-region.Done():
		t.Error("the region was released while it was held")
	default:
	}
	release()
	<-region.Done()
}
