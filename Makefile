# docs/testing.md describes these targets and their variables.
KERNELS ?= 6.12 6.1
PACKAGES ?= ./...
PASSES ?= native race guest
TESTFLAGS ?=
BENCHFLAGS ?=
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)
export KERNELS PACKAGES PASSES

GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT := bin/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint
APIDIFF_VERSION := v0.0.0-20261121134650-e1094eeca1b5
APIDIFF := bin/apidiff-$(APIDIFF_VERSION)/apidiff

QEMU_amd64 := qemu-system-x86
QEMU_arm64 := qemu-system-arm
GUEST_PACKAGES = $(QEMU_$(shell go env GOHOSTARCH)) xz-utils zstd
# The C programs that the tests run as peers, and what it takes to compile those of our own.
TEST_PACKAGES := gcc libc6-dev linux-libc-dev git iproute2 kmod ibverbs-utils ibverbs-providers \
	rdmacm-utils perftest dapl2-utils libdapl-dev libibverbs-dev librdmacm-dev

INSTALL := scripts/install-packages.sh
BUILD = CGO_ENABLED=0 go build -trimpath -buildvcs=false -ldflags '$(if $(VERSION),-X main.version=$(VERSION))'
MODEL_DEMO := bin/connectx run -devices roce scripts/ping-pong.sh bin/scm-pingpong 'the ConnectX model'

.PHONY: build demo bench bench-overhead bench-rxe test test-full test-race soak test-arm64 cross lint check-api api dist guests clean bin/rxe-guest bin/connectx

build:
	$(BUILD) -o bin/scm-pingpong ./cmd/scm-pingpong

demo: build bin/rxe-guest bin/connectx
	@if bin/scm-pingpong --check >/dev/null 2>&1; then \
		scripts/ping-pong.sh bin/scm-pingpong; \
	else \
		echo "No usable RDMA device here, so this runs on soft-RoCE in a throw-away QEMU guest."; \
		$(INSTALL) $(GUEST_PACKAGES) && \
		bin/rxe-guest run -timeout 5m scripts/ping-pong.sh bin/scm-pingpong </dev/null; \
	fi
	@printf '\n%s\n' "The same binary now runs on the software MODEL of a ConnectX (mlx5). These times are not a NIC's."
	@if bin/connectx run true 2>/dev/null; then \
		$(MODEL_DEMO); \
	else \
		$(INSTALL) $(GUEST_PACKAGES) && bin/rxe-guest run -timeout 5m $(MODEL_DEMO) </dev/null; \
	fi

test: guests
	@scripts/test.sh -short $(TESTFLAGS)

test-full: guests
	@scripts/test.sh -timeout 20m $(TESTFLAGS)

test-race: PASSES = race guest-race
test-race: guests
	@scripts/test.sh -timeout 30m $(TESTFLAGS)

soak: PASSES = native guest
soak: guests
	@PURERDMA_SOAK=1 scripts/test.sh -timeout 3h $(TESTFLAGS)

bench-overhead:
	@$(INSTALL) $(TEST_PACKAGES)
	CGO_ENABLED=0 go run -buildvcs=false ./test/overhead
	CGO_ENABLED=0 go run -buildvcs=false ./test/overhead -members 10000 -time 20s

bench: bench-overhead bench-rxe

bench-rxe: build guests
	@CGO_ENABLED=0 go build -buildvcs=false -o bin/bench ./test/bench
	@gcc -O2 -shared -fPIC -o bin/ucmshim.so test/ucm/testdata/ucmshim.c -ldl
	@status=0; for kernel in $(KERNELS); do \
		bin/rxe-guest run -kernel $$kernel -timeout 1h bin/bench $(BENCHFLAGS) </dev/null || status=1; \
	done; exit $$status

# An arm64 guest on an amd64 machine has busybox but none of the machine's own programs, so the
# tests that run one of those are left out.
ARM64_GUEST = $(CURDIR)/bin/rxe-guest run -arch arm64 -kernel $(firstword $(KERNELS)) -timeout 20m
ARM64_TEST = GOARCH=arm64 CGO_ENABLED=0 PURERDMA_STRICT=1 go test -count=1 -p 1 -short -exec '$(ARM64_GUEST)' $(TESTFLAGS)
test-arm64: bin/rxe-guest
	@$(INSTALL) $(QEMU_arm64) xz-utils
	PURERDMA_DEVICE=rxe $(ARM64_TEST) -skip RDMAStatistic ./uverbs
	PURERDMA_DEVICE=model $(ARM64_TEST) ./uverbs ./scm
	$(ARM64_TEST) -skip 'Libmlx5|Planted' ./test/mlx5
	GOARCH=arm64 $(BUILD) -o bin/arm64/scm-pingpong ./cmd/scm-pingpong
	$(ARM64_GUEST) scripts/ping-pong.sh bin/arm64/scm-pingpong </dev/null

cross:
	@scripts/cross-compile.sh

guests: bin/rxe-guest bin/connectx
	@$(INSTALL) $(GUEST_PACKAGES) $(TEST_PACKAGES)
	@for kernel in $(KERNELS); do bin/rxe-guest prepare -kernel $$kernel || exit; done

bin/rxe-guest:
	@CGO_ENABLED=0 go build -buildvcs=false -o $@ ./test/rxe/cmd/rxe-guest

bin/connectx:
	@CGO_ENABLED=0 go build -buildvcs=false -o $@ ./test/cmd/connectx

lint: $(GOLANGCI_LINT)
	@$(INSTALL) shellcheck
	@unformatted=$$(gofmt -l .) && [ -z "$$unformatted" ] || { echo "gofmt would change: $$unformatted"; exit 1; }
	go vet ./...
	$(GOLANGCI_LINT) run ./...
	shellcheck .ci/run $$(find . -name '*.sh')

$(GOLANGCI_LINT):
	GOBIN=$(CURDIR)/$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)

check-api: $(APIDIFF)
	scripts/api.sh $(APIDIFF) check

api: $(APIDIFF)
	scripts/api.sh $(APIDIFF) record

$(APIDIFF):
	GOBIN=$(CURDIR)/$(@D) go install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)

dist:
	rm -rf dist
	GOOS=linux GOARCH=amd64 GOAMD64=v1 $(BUILD) -o dist/scm-pingpong-linux-amd64 ./cmd/scm-pingpong
	GOOS=linux GOARCH=arm64 GOARM64=v8.0 $(BUILD) -o dist/scm-pingpong-linux-arm64 ./cmd/scm-pingpong
	cd dist && sha256sum scm-pingpong-* >SHA256SUMS

clean:
	rm -rf bin dist
