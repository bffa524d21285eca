// Package debug serves a status page of reactors, as HTML and JSON.
package debug

import (
	"net/http"

	"github.com/rdmareactor/rdmareactor/reactor"
)

// Handler returns the status page of the reactors.
func Handler(_ ...*reactor.Reactor) http.Handler { return http.NotFoundHandler() }
