//go:build linux

package rdmagrpc_test

import (
	"debug/buildinfo"
	"os"
	"os/exec"
	"path/filepath"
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
		if top, _, _ := strings.Cut(name, "/"); top != "examples" && top != "tests" && top != "cmd" && strings.Contains(deps, grpcPath) {
			importers = append(importers, name)
		}
	}
	if !slices.Equal(importers, []string{"conn/rdmagrpc"}) {
		t.Errorf("these depend on gRPC: %v", importers)
	}
}

func TestProgramOnConnDoesNotLinkGRPC(t *testing.T) {
	dir := t.TempDir()
	source, program := filepath.Join(dir, "main.go"), filepath.Join(dir, "program")
	must(t, os.WriteFile(source, []byte(`package main; import "`+module+`/conn"; func main() { conn.Listen(nil, "", conn.Config{}) }`), 0o600))
	goTool(t, "build", "-o", program, source)
	info, err := buildinfo.ReadFile(program)
	must(t, err)
	if linked := info.String(); !strings.Contains(linked, "panjf2000/gnet") || strings.Contains(linked, grpcPath) || strings.Contains(linked, "protobuf") {
		t.Errorf("the program links:\n%s", linked)
	}
}
