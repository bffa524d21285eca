// Command statements lists the statements that hide in an if or a switch, or that share a
// line, in the Go files that it is given. No linter of golangci-lint finds them all.
package main

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"log"
	"os"
)

func main() {
	files, found := token.NewFileSet(), 0
	for _, name := range os.Args[1:] {
		file, err := parser.ParseFile(files, name, nil, parser.ParseComments|parser.SkipObjectResolution)
		if err != nil {
			log.Fatal(err)
		}
		if ast.IsGenerated(file) {
			continue
		}
		for node := range ast.Preorder(file) {
			statement := hiddenIn(files, node)
			if statement != nil {
				fmt.Printf("%v: give this statement a line of its own\n", files.Position(statement.Pos()))
				found++
			}
		}
	}
	if found > 0 {
		os.Exit(1)
	}
}

func hiddenIn(files *token.FileSet, node ast.Node) ast.Stmt {
	switch node := node.(type) {
	case *ast.IfStmt:
		return node.Init
	case *ast.SwitchStmt:
		return node.Init
	case *ast.TypeSwitchStmt:
		return node.Init
	case *ast.BlockStmt:
		// gofmt leaves several statements on a line only in a short function.
		if len(node.List) > 1 && files.Position(node.Lbrace).Line == files.Position(node.Rbrace).Line {
			return node.List[1]
		}
	}
	return nil
}
