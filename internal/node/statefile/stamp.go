package statefile

import (
	"io/fs"
	"os"
)

// Stamps remembers how some files were, so that a change can be noticed without reading them.
type Stamps map[string]fs.FileInfo

// Stamp returns the stamps of files as they are now.
func Stamp(paths ...string) Stamps {
	s := Stamps{}
	for _, path := range paths {
		s[path], _ = os.Lstat(path) // One that is missing has none, and counts as changed.
	}
	return s
}

// Changed returns the files that are no longer as they were.
func (s Stamps) Changed() (paths []string) {
	for path, was := range s {
		is, err := os.Lstat(path)
		if err != nil || was == nil || !os.SameFile(was, is) || is.Size() != was.Size() || is.Mode() != was.Mode() || !is.ModTime().Equal(was.ModTime()) {
			paths = append(paths, path)
		}
	}
	return paths
}
