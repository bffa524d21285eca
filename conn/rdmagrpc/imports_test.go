//go:build linux

package rdmagrpc_test

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const (
	module   = "github.com/rdmareactor/rdmareactor"
	grpcPath = "google.golang.org/grpc"
)

func goTool(t *testing.T, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Stderr = os.Stderr
	output, err := cmd.Output()
	must(t, err)
	return string(output)
}

func TestNoOtherLibraryPackageImportsGRPC(t *testing.T) {
	var importers []string
	for line := range strings.Lines(goTool(t, "list", "-tags=ibverbs", "-f", `{{.ImportPath}} {{join .Deps " "}}`, module+"/...")) {
		name, deps, _ := strings.Cut(strings.TrimPrefix(line, module+"/"), " ")
		top, _, _ := strings.Cut(name, "/")
		forPrograms := top == "examples" || top == "tests" || top == "cmd" || name == "internal/cli"
		if !forPrograms && strings.Contains(deps, grpcPath) {
			importers = append(importers, name)
		}
	}
	if !slices.Equal(importers, []string{"conn/rdmagrpc"}) {
		t.Errorf("these depend on gRPC: %v", importers)
	}
}
