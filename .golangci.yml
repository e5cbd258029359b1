version: "2"

run:
  tests: true
  allow-serial-runners: true

linters:
  default: standard
  exclusions:
    rules:
      - linters: [errcheck]
        source: '^\s*defer .*\.Close\(.*\)'
      - linters: [errcheck]
        path: _test\.go$
        text: '\.Close` is not checked'

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
