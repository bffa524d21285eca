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
      rules:
        fsm-library:
          files: ["$all", "!**/fsm/*.go"]
          deny:
            - { pkg: github.com/looplab/fsm, desc: only package fsm runs state machines }
  exclusions:
    presets: [std-error-handling]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/rdmareactor/rdmareactor]
