# packaging/dist runs nfpm on this, in a folder that is laid out as the tarball is.
name: twill
arch: ${ARCH}
version: ${VERSION}
version_schema: none
section: net
maintainer: The twill authors
license: Apache-2.0
description: |-
  flat container network with service routing
  Twill gives containers a flat network across machines and routes their
  service addresses, in place of flannel and kube-proxy.
umask: 0o022
rpm:
  buildhost: twill
contents:
  - {src: bin/*, dst: /usr/bin/}
  - {src: lib/systemd/system/*, dst: /usr/lib/systemd/system/}
  - {src: share/man/man8/*, dst: /usr/share/man/man8/}
  - {src: share/doc/twill, dst: /usr/share/doc/twill, type: tree}
  - {src: share/bash-completion/completions/twill, dst: /usr/share/bash-completion/completions/twill}
  - {src: share/fish/vendor_completions.d/twill.fish, dst: /usr/share/fish/vendor_completions.d/twill.fish}
  - {src: share/zsh/site-functions/_twill, dst: /usr/share/zsh/vendor-completions/_twill, packager: deb}
  - {src: share/zsh/site-functions/_twill, dst: /usr/share/zsh/site-functions/_twill, packager: rpm}
scripts:
  postinstall: ../after-install
  preremove: ../before-remove
