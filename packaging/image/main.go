// Command image makes twill's OCI image from its binaries, without a container runtime.
//
//	image -name NAME -out FILE [-push NAME] ARCH=FOLDER...
package main

import (
	"archive/tar"
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

func main() {
	imageName, out, push := flag.String("name", "", "the name in the archive"), flag.String("out", "", "the archive"), flag.String("push", "", "a name to push it under")
	flag.Parse()
	if err := run(*imageName, *out, *push, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(1)
	}
}

func run(imageName, out, push string, builds []string) error {
	index := mutate.IndexMediaType(empty.Index, types.OCIImageIndex)
	for _, build := range builds {
		arch, dir, _ := strings.Cut(build, "=")
		image, err := newImage(arch, dir)
		if err != nil {
			return err
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: arch}}})
	}
	if err := writeArchive(index, imageName, out); err != nil || push == "" {
		return err
	}
	ref, err := name.ParseReference(push, name.StrictValidation)
	if err != nil {
		return err
	}
	return remote.WriteIndex(ref, index, remote.WithAuthFromKeychain(authn.DefaultKeychain))
}

func newImage(arch, dir string) (v1.Image, error) {
	var files bytes.Buffer
	w := tar.NewWriter(&files)
	var errs []error
	for _, folder := range []string{"host/", "usr/", "usr/bin/"} {
		errs = append(errs, w.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: folder, Mode: 0o755}))
	}
	// With the node's /usr mounted at /host/usr, these make /host a root that its programs run in.
	for _, folder := range []string{"lib", "lib64", "sbin"} {
		errs = append(errs, w.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: "host/" + folder, Linkname: "usr/" + folder}))
	}
	for _, program := range []string{"twill", "twill-cni"} {
		errs = append(errs, addFile(w, os.DirFS(dir), program, "usr/bin/"+program, 0o755))
	}
	if err := errors.Join(append(errs, w.Close())...); err != nil {
		return nil, err
	}
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files.Bytes())), nil },
		tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	base, err := mutate.ConfigFile(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON), &v1.ConfigFile{
		OS: "linux", Architecture: arch, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Entrypoint: []string{"/usr/bin/twill"}, Env: []string{"PATH=/usr/bin"}},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}

// addFile leaves out times and owners, so that the same binaries give the same bytes.
func addFile(w *tar.Writer, from fs.FS, path, as string, mode int64) error {
	content, err := fs.ReadFile(from, path)
	if err != nil {
		return err
	}
	if err := w.WriteHeader(&tar.Header{Name: as, Mode: mode, Size: int64(len(content))}); err != nil {
		return err
	}
	_, err = w.Write(content)
	return err
}

func writeArchive(index v1.ImageIndex, imageName, out string) error {
	dir, err := os.MkdirTemp("", "image")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	folder, err := layout.Write(dir, empty.Index)
	if err == nil {
		err = folder.AppendIndex(index, layout.WithAnnotations(map[string]string{"io.containerd.image.name": imageName, "org.opencontainers.image.ref.name": imageName}))
	}
	if err = errors.Join(err, os.MkdirAll(filepath.Dir(out), 0o755)); err != nil {
		return err
	}
	file, err := os.Create(out)
	if err != nil {
		return err
	}
	w := tar.NewWriter(file)
	err = fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		return addFile(w, os.DirFS(dir), path, path, 0o644)
	})
	return errors.Join(err, w.Close(), file.Close())
}
