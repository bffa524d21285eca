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
            - ${config-path}/internal/raceorder/**
            - ${config-path}/internal/address/**
            - ${config-path}/internal/sysfs/**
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
            # It stands in for a listening socket that siw has lost.
            - github.com/rdmareactor/rdmareactor/verbs/iwarp$
            - github.com/rdmareactor/rdmareactor/verbs/iwarp/internal
            - github.com/rdmareactor/rdmareactor/internal/tcpport
            - github.com/rdmareactor/rdmareactor/internal/sysfs
            - github.com/rdmareactor/rdmareactor/internal/fifo
            - github.com/rdmareactor/rdmareactor/internal/raceorder
          deny: *outside
        foundations:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/pool/**
            - ${config-path}/tracing/**
            - ${config-path}/internal/loop/**
            - ${config-path}/internal/tcpport/**
          allow:
            - github.com/rdmareactor/rdmareactor/verbs$
            - github.com/rdmareactor/rdmareactor/fsm
            - github.com/rdmareactor/rdmareactor/internal/fifo
            - github.com/rdmareactor/rdmareactor/internal/sysfs
          deny: *outside
        devices:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/internal/device/**
            - ${config-path}/internal/engine/**
            - ${config-path}/internal/pairing/**
          allow:
            - github.com/rdmareactor/rdmareactor/internal/pairing
            - github.com/rdmareactor/rdmareactor/internal/tcpport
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
        conn-parts:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/conn/internal/bulk/**
            - ${config-path}/conn/internal/cause/**
            - ${config-path}/conn/internal/status/**
            - ${config-path}/conn/internal/wire/**
          allow:
            - github.com/rdmareactor/rdmareactor/verbs$
            - github.com/rdmareactor/rdmareactor/fsm
            - github.com/rdmareactor/rdmareactor/pool
            - github.com/rdmareactor/rdmareactor/tracing
            - github.com/rdmareactor/rdmareactor/internal/device
            - github.com/rdmareactor/rdmareactor/internal/engine
            - github.com/rdmareactor/rdmareactor/internal/fifo
            - github.com/rdmareactor/rdmareactor/internal/loop
          deny: *outside
        # They do no I/O.
        arithmetic:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/conn/internal/flow/**
            - ${config-path}/conn/internal/path/**
          allow:
            - github.com/rdmareactor/rdmareactor/conn/internal/wire
            - github.com/rdmareactor/rdmareactor/internal/fifo
          deny: *outside
        ring:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/conn/internal/ring/**
          allow:
            - github.com/rdmareactor/rdmareactor/conn/internal/wire
            - github.com/rdmareactor/rdmareactor/verbs$
            - github.com/rdmareactor/rdmareactor/internal/fifo
            - github.com/rdmareactor/rdmareactor/internal/raceorder
            - github.com/rdmareactor/rdmareactor/internal/loop
          deny: *outside
        # They wrap any path, and so see no queue pair.
        layers:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/conn/internal/resume/**
            - ${config-path}/conn/internal/secure/**
          allow:
            - github.com/rdmareactor/rdmareactor/conn/internal/bulk
            - github.com/rdmareactor/rdmareactor/conn/internal/cause
            - github.com/rdmareactor/rdmareactor/conn/internal/flow
            - github.com/rdmareactor/rdmareactor/conn/internal/path
            - github.com/rdmareactor/rdmareactor/conn/internal/wire
            - github.com/rdmareactor/rdmareactor/internal/fifo
            - github.com/rdmareactor/rdmareactor/internal/loop
          deny: *outside
        endpoint:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/conn/internal/endpoint/**
          allow:
            - github.com/rdmareactor/rdmareactor/conn/internal/bulk
            - github.com/rdmareactor/rdmareactor/conn/internal/cause
            - github.com/rdmareactor/rdmareactor/conn/internal/flow
            - github.com/rdmareactor/rdmareactor/conn/internal/path
            - github.com/rdmareactor/rdmareactor/conn/internal/resume
            - github.com/rdmareactor/rdmareactor/conn/internal/ring
            - github.com/rdmareactor/rdmareactor/conn/internal/secure
            - github.com/rdmareactor/rdmareactor/conn/internal/wire
            - github.com/rdmareactor/rdmareactor/verbs$
            - github.com/rdmareactor/rdmareactor/fsm
            - github.com/rdmareactor/rdmareactor/pool
            - github.com/rdmareactor/rdmareactor/tracing
            - github.com/rdmareactor/rdmareactor/internal/device
            - github.com/rdmareactor/rdmareactor/internal/engine
            - github.com/rdmareactor/rdmareactor/internal/fifo
            - github.com/rdmareactor/rdmareactor/internal/loop
          deny: *outside
        # It knows nothing of messages.
        connect:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/conn/internal/connect/**
          allow:
            - github.com/rdmareactor/rdmareactor/conn/internal/cause
            - github.com/rdmareactor/rdmareactor/conn/internal/connect
            - github.com/rdmareactor/rdmareactor/conn/internal/endpoint
            - github.com/rdmareactor/rdmareactor/conn/internal/status
            - github.com/rdmareactor/rdmareactor/conn/internal/wire
            - github.com/rdmareactor/rdmareactor/verbs$
            - github.com/rdmareactor/rdmareactor/fsm
            - github.com/rdmareactor/rdmareactor/tracing
            - github.com/rdmareactor/rdmareactor/internal/address
            - github.com/rdmareactor/rdmareactor/internal/device
            - github.com/rdmareactor/rdmareactor/internal/engine
            - github.com/rdmareactor/rdmareactor/internal/fifo
            - github.com/rdmareactor/rdmareactor/internal/loop
            - github.com/rdmareactor/rdmareactor/internal/pairing
            - github.com/rdmareactor/rdmareactor/internal/tcpport
          deny: *outside
        conn:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/conn/*.go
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
        valkey: # the public API alone
          list-mode: strict
          files:
            - "!$test"
            - ${config-path}/conn/valkey/**
          allow:
            - $gostd
            - github.com/rdmareactor/rdmareactor/verbs$
            - github.com/rdmareactor/rdmareactor/fsm
            - github.com/rdmareactor/rdmareactor/reactor
            - github.com/rdmareactor/rdmareactor/conn$
        rdmagrpc:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/conn/rdmagrpc/**
          allow:
            - github.com/rdmareactor/rdmareactor/internal/address
            - github.com/rdmareactor/rdmareactor/internal/engine # for the reactor's telemetry
            - github.com/rdmareactor/rdmareactor/reactor
            - github.com/rdmareactor/rdmareactor/conn$
            - github.com/rdmareactor/rdmareactor/conn/internal/callmetrics
            - github.com/rdmareactor/rdmareactor/conn/rpc$
          deny: # all of the usual list but gRPC
            - { pkg: github.com/rdmareactor/rdmareactor, desc: a package imports only the layers below it }
            - { pkg: go.opentelemetry.io/otel/sdk, desc: the application chooses the SDK }
            - { pkg: go.opentelemetry.io/otel/exporters, desc: the application chooses the exporter }
        callmetrics:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/conn/internal/callmetrics/**
          allow:
            - github.com/rdmareactor/rdmareactor/tracing
            - github.com/rdmareactor/rdmareactor/internal/address
          deny: *outside
        transfer:
          list-mode: lax
          files:
            - "!$test"
            - ${config-path}/conn/transfer/**
          allow:
            - github.com/rdmareactor/rdmareactor/tracing
            - github.com/rdmareactor/rdmareactor/internal/engine # for the reactor's telemetry and drain
            - github.com/rdmareactor/rdmareactor/internal/fifo
            - github.com/rdmareactor/rdmareactor/internal/loop # to refuse a wait in a callback
            - github.com/rdmareactor/rdmareactor/conn/internal/status # for the status page
            - github.com/rdmareactor/rdmareactor/reactor
            - github.com/rdmareactor/rdmareactor/conn$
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
        test-helpers:
          files:
            - "!$test"
            - ${config-path}/conn/**
            - ${config-path}/reactor/**
            - ${config-path}/cmd/**
            - ${config-path}/examples/**
          deny:
            - { pkg: github.com/rdmareactor/rdmareactor/internal/faulttest, desc: it is for tests }
            - { pkg: github.com/rdmareactor/rdmareactor/internal/testbed, desc: it is for tests }
            - { pkg: github.com/rdmareactor/rdmareactor/internal/testenv, desc: it is for tests }
            - { pkg: github.com/rdmareactor/rdmareactor/verbs/verbstest, desc: it is for tests }
        programs:
          files:
            - "!$test"
            - ${config-path}/conn/**
            - ${config-path}/reactor/**
          deny:
            - { pkg: github.com/rdmareactor/rdmareactor/internal/cmdline, desc: it is for programs }
            - { pkg: github.com/rdmareactor/rdmareactor/internal/hostcheck, desc: it is for programs }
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
