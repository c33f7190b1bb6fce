// Package promises records what releases have promised: each list here may only grow, and each fixture in formats
// must open. The tests of the other lists are beside the code that they are about.
package promises

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"twill/internal/lab/promise"
)

func TestExportedNames(t *testing.T) {
	var names []string
	err := filepath.WalkDir("../..", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && slices.Contains([]string{"internal", "cmd", "tests", "packaging"}, entry.Name()) {
			return fs.SkipDir
		}
		if err != nil || filepath.Ext(path) != ".go" || strings.HasSuffix(path, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, 0)
		if err == nil {
			exports(file, func(parts ...string) {
				names = append(names, strings.TrimSpace(strings.TrimPrefix(filepath.Dir(path), "../../")+"."+strings.Join(parts, " ")))
			})
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	promise.OnlyGrows(t, "api.txt", names)
}

func exports(file *ast.File, add func(...string)) {
	for _, declaration := range file.Decls {
		switch d := declaration.(type) {
		case *ast.FuncDecl:
			name := d.Name.Name
			if d.Recv != nil {
				name = strings.TrimPrefix(types.ExprString(d.Recv.List[0].Type), "*") + "." + name
			}
			if d.Name.IsExported() && token.IsExported(name) {
				add(name, describe(d.Type))
			}
		case *ast.GenDecl:
			for _, spec := range d.Specs {
				exportsOf(spec, add)
			}
		}
	}
}

func exportsOf(spec ast.Spec, add func(...string)) {
	switch s := spec.(type) {
	case *ast.ValueSpec:
		for _, name := range s.Names {
			if name.IsExported() {
				add(name.Name)
			}
		}
	case *ast.TypeSpec:
		if !s.Name.IsExported() {
			return
		}
		// An interface is one line, since another method would break those who implement it.
		structure, isStruct := s.Type.(*ast.StructType)
		if !isStruct {
			add(s.Name.Name, describe(s.Type))
			return
		}
		add(s.Name.Name, "struct")
		for _, field := range structure.Fields.List {
			if len(field.Names) == 0 {
				add(s.Name.Name, "embeds", describe(field.Type))
			}
			for _, name := range field.Names {
				if name.IsExported() {
					add(s.Name.Name+"."+name.Name, describe(field.Type))
				}
			}
		}
	}
}

// describe leaves out the names of parameters, which may change.
func describe(e ast.Expr) string {
	ast.Inspect(e, func(n ast.Node) bool {
		if f, ok := n.(*ast.FuncType); ok {
			for _, list := range []*ast.FieldList{f.Params, f.Results} {
				if list == nil {
					continue
				}
				var unnamed []*ast.Field
				for _, field := range list.List {
					unnamed = append(unnamed, slices.Repeat([]*ast.Field{{Type: field.Type}}, max(len(field.Names), 1))...)
				}
				list.List = unnamed
			}
		}
		return true
	})
	return types.ExprString(e)
}
