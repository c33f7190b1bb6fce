// Package manifests holds the files that twill installs by itself.
package manifests

import "embed"

// Files holds the systemd units.
//
//go:embed *.service
var Files embed.FS
