version: "2"

run:
  allow-parallel-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bidichk
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - gocheckcompilerdirectives
    - intrange
    - mirror
    - nilnesserr
    - nolintlint
    - nosprintfhostport
    - reassign
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    # Imports go one way, though tests may import upwards:
    #   cmd > tool > transfer > rpc, shmipc, ringbuf, stream, multiqp > fabric > rdmacm > uverbs > provider > kernel > wait
    # Each "below" rule keeps one layer out of all the folders below it. uverbs/work
    # has only plain types, and every layer may use it.
    depguard:
      rules:
        below-kernel:
          files:
            - "${base-path}/internal/wait/**"
            - "!$test"
          deny:
            - {pkg: github.com/goverbs/goverbs/internal/kernel, desc: it is a higher layer}
        below-provider:
          files:
            - "${base-path}/internal/{wait,kernel}/**"
            - "!$test"
          deny:
            - {pkg: github.com/goverbs/goverbs/internal/provider, desc: it is a higher layer}
        below-uverbs:
          files:
            - "${base-path}/internal/{wait,kernel,provider}/**"
            - "!$test"
          deny:
            - {pkg: github.com/goverbs/goverbs/uverbs$, desc: it is a higher layer}
        below-rdmacm:
          files:
            - "${base-path}/internal/{wait,kernel,provider}/**"
            - "${base-path}/uverbs/**"
            - "!${base-path}/uverbs/multiqp/**"
            - "!$test"
          deny:
            - {pkg: github.com/goverbs/goverbs/rdmacm$, desc: it is a higher layer}
        below-fabric:
          files:
            - "${base-path}/internal/{wait,kernel,provider}/**"
            - "${base-path}/{uverbs,rdmacm}/**"
            - "!${base-path}/{uverbs/multiqp,rdmacm/stream}/**"
            - "!$test"
          deny:
            - {pkg: github.com/goverbs/goverbs/internal/fabric, desc: it is a higher layer}
        below-protocols:
          files:
            - "${base-path}/internal/{wait,kernel,provider,fabric}/**"
            - "${base-path}/{uverbs,rdmacm}/**"
            - "!${base-path}/{uverbs/multiqp,rdmacm/stream}/**"
            - "!$test"
          deny:
            - {pkg: github.com/goverbs/goverbs/rpc, desc: it is a higher layer}
            - {pkg: github.com/goverbs/goverbs/shmipc, desc: it is a higher layer}
            - {pkg: github.com/goverbs/goverbs/ringbuf, desc: it is a higher layer}
            - {pkg: github.com/goverbs/goverbs/rdmacm/stream, desc: it is a higher layer}
            - {pkg: github.com/goverbs/goverbs/uverbs/multiqp, desc: it is a higher layer}
        below-transfer:
          files:
            - "${base-path}/internal/{wait,kernel,provider,fabric}/**"
            - "${base-path}/{uverbs,rdmacm,rpc,shmipc,ringbuf}/**"
            - "!$test"
          deny:
            - {pkg: github.com/goverbs/goverbs/transfer, desc: it is a higher layer}
        below-tool:
          files:
            - "${base-path}/internal/{wait,kernel,provider,fabric}/**"
            - "${base-path}/{uverbs,rdmacm,rpc,shmipc,ringbuf,transfer}/**"
            - "!${base-path}/rpc/{internal/*test,internal/suite}/**"
            - "!${base-path}/transfer/internal/suite/**"
            - "!$test"
          deny:
            - {pkg: github.com/goverbs/goverbs/internal/tool, desc: it is a higher layer}
        core:
          files:
            - "${base-path}/internal/{wait,kernel,provider,fabric}/**"
            - "${base-path}/{uverbs,rdmacm,rpc,shmipc,ringbuf,transfer}/**"
            - "!${base-path}/rpc/{grpcbridge,protocodec,rpcprom,internal/*test,internal/suite}/**"
            - "!${base-path}/transfer/internal/suite/**"
            - "!$test"
          deny:
            - {pkg: github.com/spf13, desc: core packages link no CLI library}
            - {pkg: github.com/schollz, desc: core packages link no CLI library}
            - {pkg: github.com/prometheus, desc: only rpcprom links a metrics library}
            - {pkg: google.golang.org, desc: only grpcbridge and protocodec link gRPC or protobuf}
            - {pkg: github.com/goverbs/goverbs/internal/sim, desc: it is for tests}
            - {pkg: github.com/goverbs/goverbs/internal/testkit, desc: it is for tests}
            - {pkg: github.com/goverbs/goverbs/testenv, desc: it is for tests}
        wire:
          files:
            - "${base-path}/rpc/internal/wire/**"
            - "!$test"
          deny:
            - {pkg: net$, desc: the wire format does no I/O}
            - {pkg: os, desc: the wire format does no I/O}
            - {pkg: syscall, desc: the wire format does no I/O}
            - {pkg: golang.org/x/sys, desc: the wire format does no I/O}
            - {pkg: github.com/goverbs/goverbs/uverbs, desc: the wire format does no I/O}
            - {pkg: github.com/goverbs/goverbs/rdmacm, desc: the wire format does no I/O}
            - {pkg: github.com/goverbs/goverbs/rpc/internal/link, desc: the wire format does no I/O}
    errcheck:
      exclude-functions:
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: context-as-argument
          arguments:
            - allow-types-before: "*testing.T,*testing.B,testing.TB"
        - name: dot-imports
        - name: error-return
        - name: error-strings
        - name: exported
          arguments: [disable-stuttering-check]
        - name: indent-error-flow
        - name: package-comments
        - name: receiver-naming
        - name: superfluous-else
        - name: var-declaration
  exclusions:
    generated: strict
    rules:
      # Errors from letting go of something are checked where data depends on them.
      - linters: [errcheck]
        text: '(Close|os\.Remove|os\.RemoveAll|os\.Unsetenv)` is not checked'

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes: [github.com/goverbs/goverbs]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
