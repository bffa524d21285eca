//go:build rdmavm && ibverbs

package ibv_test

import (
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

func TestConformance(t *testing.T) {
	testenv.CheckLeaks(t)
	verbstest.Run(t, verbstest.Target{
		Provider: ibv.Provider{}, Addr: testenv.Addr(), UncheckedReads: testenv.OnSIW(),
	})
}
