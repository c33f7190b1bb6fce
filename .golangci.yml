version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - exhaustive
    - gocritic
    - intrange
    - misspell
    - nilerr
    - nolintlint
    - revive
    - sloglint
    - unconvert
    - usestdlibvars
  settings:
    exhaustive:
      default-signifies-exhaustive: true
    nolintlint:
      require-explanation: true
      require-specific: true
    sloglint:
      no-global: all
      static-msg: true
    depguard:
      rules:
        models:
          files: ["${base-path}/subnet/*.go", "${base-path}/backend/*.go", "${base-path}/svc/*.go"]
          deny:
            - {pkg: go.etcd.io, desc: models know no store}
            - {pkg: k8s.io, desc: models know no store}
            - {pkg: github.com/vishvananda, desc: models know no kernel}
            - {pkg: github.com/mdlayher, desc: models know no kernel}
            - {pkg: github.com/moby/ipvs, desc: models know no kernel}
            - {pkg: twill/internal/linux, desc: models know no kernel}
            - {pkg: twill/internal/netfilter, desc: models know no kernel}
        implementations:
          files: ["${base-path}/subnet/**", "${base-path}/backend/**", "${base-path}/svc/**", "${base-path}/plugin/**", "!$test"]
          list-mode: lax
          allow: [twill/backend/internal, twill/backend/udp/internal, twill/subnet/internal, twill/svc/internal]
          deny:
            - {pkg: twill/subnet/, desc: no implementation imports a sibling}
            - {pkg: twill/backend/, desc: no implementation imports a sibling}
            - {pkg: twill/svc/, desc: no implementation imports a sibling}
            - {pkg: twill/daemon, desc: imports point from the daemon to its parts}
        reconcile:
          files: ["**/internal/reconcile/**"]
          list-mode: lax
          allow: [twill/internal/reconcile]
          deny:
            - {pkg: twill/, desc: the loop knows nothing of what it runs}
        machine:
          files: ["**/internal/linux/**", "**/internal/netfilter/**", "!$test"]
          deny:
            - {pkg: twill/internal/control, desc: the kernel's packages know no store}
            - {pkg: twill/internal/provision, desc: the kernel's packages know no command}
            - {pkg: twill/internal/diagnose, desc: the kernel's packages know no command}
        parts:
          files: ["${base-path}/internal/**", "!**/internal/provision/bringup/*.go", "!**/internal/lab/**", "!$test"]
          deny:
            - {pkg: twill/daemon, desc: imports point from the daemon to its parts}
            - {pkg: twill/internal/lab, desc: only the demo and the tests use the lab}
        netfilter:
          files: ["!**/internal/netfilter/**", "!**/labtest/**", "!$test"]
          deny:
            - {pkg: github.com/google/nftables, desc: internal/netfilter alone opens nftables}
        conntrack:
          files: ["${base-path}/cmd/twill-cni/*.go", "${base-path}/plugin/**", "**/internal/linux/kernel/*.go", "**/internal/linux/bridge/*.go", "**/internal/node/**"]
          deny:
            - {pkg: github.com/ti-mo, desc: the CNI plugin links no conntrack library}
            - {pkg: twill/internal/linux/conntrack, desc: the CNI plugin links no conntrack library}
        table-engine:
          files: ["**/internal/netfilter/nftable/*.go", "!$test"]
          deny:
            - {pkg: twill/, desc: the table engine knows nothing of twill}
        foreign-rules:
          files: ["**/internal/netfilter/foreign/*.go", "!$test"]
          deny:
            - {pkg: twill/internal/netfilter/firewall, desc: "imports point from simulate to firewall, foreign and nftable"}
            - {pkg: twill/internal/netfilter/simulate, desc: "imports point from simulate to firewall, foreign and nftable"}
        own-rules:
          files: ["**/internal/netfilter/firewall/*.go", "!$test"]
          deny:
            - {pkg: twill/internal/netfilter/simulate, desc: "imports point from simulate to firewall, foreign and nftable"}
  exclusions:
    presets: [std-error-handling]

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [twill]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
