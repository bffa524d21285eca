version: "2"

linters:
  default: standard
  enable:
    - copyloopvar
    - depguard
    - errname
    - errorlint
    - exhaustive
    - gocritic
    - misspell
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
  settings:
    exhaustive:
      default-signifies-exhaustive: true
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      # The layers of docs/architecture.md, lowest first: each lists what it may import.
      rules:
        contract:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/verbs/*.go
            - ${config-path}/fsm/**
            - ${config-path}/internal/fifo/**
            - ${config-path}/internal/address/**
            - ${config-path}/internal/retry/**
          deny: &outside
            - { pkg: github.com/rdmareactor/rdmareactor, desc: a package imports only the layers below it }
            - { pkg: google.golang.org/grpc, desc: the library does not depend on gRPC }
            - { pkg: go.opentelemetry.io/otel/sdk, desc: the application chooses the SDK }
            - { pkg: go.opentelemetry.io/otel/exporters, desc: the application chooses the exporter }
        providers:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/verbs/ibv/**
            - ${config-path}/verbs/iwarp/**
          allow:
            - github.com/rdmareactor/rdmareactor/verbs$
            - github.com/rdmareactor/rdmareactor/verbs/iwarp/internal
            - github.com/rdmareactor/rdmareactor/internal/fifo
          deny: *outside
        foundations:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/pool/**
            - ${config-path}/tracing/**
            - ${config-path}/internal/loop/**
          allow:
            - github.com/rdmareactor/rdmareactor/verbs$
            - github.com/rdmareactor/rdmareactor/fsm
            - github.com/rdmareactor/rdmareactor/internal/fifo
          deny: *outside
        devices:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/internal/device/**
            - ${config-path}/internal/engine/**
          allow:
            - github.com/rdmareactor/rdmareactor/verbs$
            - github.com/rdmareactor/rdmareactor/fsm
            - github.com/rdmareactor/rdmareactor/pool
            - github.com/rdmareactor/rdmareactor/tracing
            - github.com/rdmareactor/rdmareactor/internal/fifo
            - github.com/rdmareactor/rdmareactor/internal/loop
            - github.com/rdmareactor/rdmareactor/internal/device
          deny: *outside
        reactor:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/reactor/**
          allow:
            - github.com/rdmareactor/rdmareactor/verbs$
            - github.com/rdmareactor/rdmareactor/verbs/ibv
            - github.com/rdmareactor/rdmareactor/verbs/iwarp
            - github.com/rdmareactor/rdmareactor/pool
            - github.com/rdmareactor/rdmareactor/tracing
            - github.com/rdmareactor/rdmareactor/internal/
          deny: *outside
        conn:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/conn/*.go
            - ${config-path}/conn/internal/**
          allow:
            - github.com/rdmareactor/rdmareactor/verbs$
            - github.com/rdmareactor/rdmareactor/fsm
            - github.com/rdmareactor/rdmareactor/pool
            - github.com/rdmareactor/rdmareactor/tracing
            - github.com/rdmareactor/rdmareactor/internal/
            - github.com/rdmareactor/rdmareactor/reactor
            - github.com/rdmareactor/rdmareactor/conn/internal
          deny: *outside
        above-conn:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/conn/stream/**
            - ${config-path}/conn/rpc/**
            - ${config-path}/conn/datagram/**
            - ${config-path}/conn/debug/**
          allow:
            - github.com/rdmareactor/rdmareactor/verbs$
            - github.com/rdmareactor/rdmareactor/fsm
            - github.com/rdmareactor/rdmareactor/pool
            - github.com/rdmareactor/rdmareactor/tracing
            - github.com/rdmareactor/rdmareactor/internal/
            - github.com/rdmareactor/rdmareactor/reactor
            - github.com/rdmareactor/rdmareactor/conn
          deny: *outside
        verbstest:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/verbs/verbstest/**
          allow:
            - github.com/rdmareactor/rdmareactor/verbs
            - github.com/rdmareactor/rdmareactor/fsm
            - github.com/rdmareactor/rdmareactor/pool
            - github.com/rdmareactor/rdmareactor/tracing
            - github.com/rdmareactor/rdmareactor/internal/
            - github.com/rdmareactor/rdmareactor/reactor
            - github.com/rdmareactor/rdmareactor/conn
          deny: *outside
        fsm-library:
          files: ["$all", "!**/fsm/*.go"]
          deny:
            - { pkg: github.com/looplab/fsm, desc: only package fsm runs state machines }
  exclusions:
    presets: [std-error-handling]
    rules:
      - { linters: [revive], text: "QPs should be QPS" } # queue pairs, not queries a second
      - { linters: [gocritic], path: _test\.go, text: "mapKey: suspicious whitespace" } # input as people type it

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/rdmareactor/rdmareactor]
