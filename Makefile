# make         the static rpctool and testenv, in bin/
# make demo    a file there and back over RDMA, then latency and throughput
# make test    lint and all tests: those with RDMA on both kernels, on the emulated card, and again with -race
# make soak    the long fault tests, and the emulated card with every kernel
# make fuzz    every fuzz target, for FUZZTIME each
# make bench   the benchmarks beside their peers
# make dist    reproducible static binaries in dist/, with checksums
#
# GOVERBS_DEVICE=NAME uses a device of this host in place of a guest.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := build

# Prerequisites keep two steps from compiling the same packages at once.
MAKEFLAGS += --jobs
ifneq ($(filter clean,$(MAKECMDGOALS)),)
.NOTPARALLEL:
endif

KERNELS ?= $(or $(GOVERBS_KERNEL),$(if $(or $(GOVERBS_DEVICE),$(shell grep -qs '^12\.' /etc/debian_version || echo other)),host,6.1 6.12))
RACE_KERNELS ?= $(KERNELS)
# A run on the emulated card is KERNEL/CARD.
CARD_RUNS ?= $(firstword $(KERNELS))/mlx5
SOAK_CARD_RUNS ?= $(foreach kernel,$(KERNELS) $(if $(filter 6.1,$(KERNELS)),5.10),$(kernel)/mlx5 $(kernel)/mlx5-nowc)
FUZZTIME ?= 10s
DIST ?= dist
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)

# Every go command, those that tests start too, has the same flags, so a package
# is compiled once for each of amd64, arm64 and -race. With netgo, turning cgo on
# changes only the packages that use it.
export GOFLAGS := -trimpath -buildvcs=false -tags=netgo -gcflags=all=-dwarf=false
export CGO_ENABLED := 0
# Else each process under the race detector sleeps for a second as it exits.
export GORACE := atexit_sleep_ms=0 $(GORACE)
STATIC := go build -ldflags '-s -w -X main.version=$(VERSION)'

LINT_VERSION := 2.15.0
OWN_LINT := $(if $(filter $(LINT_VERSION),$(shell golangci-lint version --short 2>/dev/null)),,bin/lint-$(LINT_VERSION)/golangci-lint)

# Test steps take turns. The others use the CPU time that tests leave: SOON for
# what a later test step needs, IDLE for the rest.
IN_TURN := flock --close Makefile
SOON := GOGC=200 nice -n 19
IDLE := GOGC=200 chrt --idle 0
START := $(shell date +%s)
DONE = echo "== $@: done after $$(($$(date +%s) - $(START))) s"

# $(call folders,REGEXP,ROOT) lists the packages with such a line in a test file.
folders = $(patsubst %/,%,$(sort $(dir $(shell grep -rlP --include='*_test.go' --exclude-dir={testdata,bench} '$1' $2))))
TESTED := ^func (Test(?!Main\()|Fuzz|Example)
SLOWEST := ./cmd/rpctool ./rpc/internal/rdmatest ./testenv ./ringbuf/capture ./uverbs ./internal/testkit/release ./testenv/internal/hosttest ./shmipc ./ringbuf ./rpc
slowest_first = $(filter $1,$(SLOWEST)) $(filter-out $(SLOWEST),$1)
IN_GUEST = ./testenv $(call folders,testenv\.Main\(m\),.)
GUEST_PACKAGES = $(call slowest_first,$(filter $(filter-out $(CARD_ONLY),$(IN_GUEST)),$(call folders,$(TESTED),.)))
NATIVE_PACKAGES = $(call slowest_first,$(filter-out $(IN_GUEST),$(call folders,$(TESTED),.)))
CARD_ONLY := ./testenv/internal/cardtest
ON_CARD := ./rpc/% ./ringbuf/capture ./transfer ./transfer/% ./uverbs ./uverbs/% ./rdmacm ./rdmacm/% ./internal/tool/conformance
CARD_PACKAGES = $(filter $(ON_CARD),$(GUEST_PACKAGES)) $(CARD_ONLY)
BENCH_PACKAGES = $(patsubst bench/%,%,$(call folders,$(TESTED),bench/.))

# These tests only run other programs, in which the race detector sees nothing.
NO_RACE := ./cmd/rpctool ./internal/testkit/release ./testenv/internal/hosttest ./examples/shmipc

# Packages that share a named device would meet on its ports.
GO_TEST := go test -vet=off $(if $(GOVERBS_DEVICE),-p 1)
# $(call on_kernels,KERNELS,ARGUMENTS) goes on after a kernel that fails.
on_kernels = status=0; for kernel in $1; do \
	$(IN_TURN) sh -c 'echo "== $@ on kernel $$0"; GOVERBS_KERNEL=$$0 exec "$$@"' $$kernel $(GO_TEST) $2 || status=1; done; exit $$status
# $(call on_cards,RUNS,ARGUMENTS) does the same with the emulated card, unless a device was named.
on_cards = status=0; for run in $(if $(GOVERBS_DEVICE),,$1); do \
	$(IN_TURN) sh -c 'echo "== $@ on $$0"; GOVERBS_KERNEL=$${0%/*} GOVERBS_CARD=$${0\#\#*/} exec "$$@"' $$run $(GO_TEST) $2 || status=1; done; exit $$status

.PHONY: build demo test setup packages kernels modules stdlib testenv compile compile-race compile-cross \
	vet lint test-native test-guest test-card test-race soak soak-faults soak-card fuzz bench dist clean

build: testenv
	$(STATIC) -o bin/ ./cmd/rpctool

demo: KERNELS = $(GOVERBS_KERNEL)
demo: build setup
	bin/testenv scripts/demo.sh bin/rpctool bin/rpctool </dev/null
	@$(if $(GOVERBS_DEVICE),,printf '\nThese times are those of software RDMA in a virtual machine. For a card: make demo GOVERBS_DEVICE=NAME\n')

test: test-guest test-card test-native test-race vet lint
	@$(DONE)

setup: packages kernels

packages:
	@scripts/setup.sh $(if $(filter-out demo build,$(MAKECMDGOALS)),test,demo)

kernels: packages testenv
	@scripts/setup.sh kernels $(KERNELS)

# The standard library compiles while the modules download.
stdlib:
	@go build net/http testing

modules:
	@go mod download

testenv: stdlib modules
	$(STATIC) -o bin/ ./cmd/testenv

compile: testenv
	@GOGC=200 go list -export -test ./... >/dev/null
	@$(DONE)

compile-race: compile packages
	@CGO_ENABLED=1 $(SOON) go list -race -export -test $(filter-out $(NO_RACE),$(GUEST_PACKAGES) $(NATIVE_PACKAGES)) >/dev/null
	@$(DONE)

OTHER_ARCH = $(filter-out $(shell go env GOHOSTARCH),amd64 arm64)
compile-cross: compile
	@GOARCH=$(OTHER_ARCH) $(SOON) go build ./...
	@$(DONE)

# Only the module in bench/ uses cgo, and only on this machine's architecture.
vet: compile-cross packages
	@$(IDLE) go build ./...
	@$(IDLE) go vet ./...
	@GOARCH=$(OTHER_ARCH) $(IDLE) go vet ./...
	@CGO_ENABLED=1 $(IDLE) go vet -C bench ./...
	@GOARCH=$(OTHER_ARCH) $(IDLE) go vet -C bench ./...
	@$(DONE)

lint: compile packages $(OWN_LINT)
	@$(IDLE) $(or $(OWN_LINT),golangci-lint) run ./...
	@cd bench && CGO_ENABLED=1 $(IDLE) $(if $(OWN_LINT),../$(OWN_LINT),golangci-lint) run --config ../.golangci.yml ./...
	@$(DONE)

# Most of its linters never run here, so they are compiled without optimisation.
%/golangci-lint: | compile
	@echo "building golangci-lint $(LINT_VERSION) into $(@D)"
	@GOBIN="$$PWD/$(@D)" $(IDLE) go install -ldflags '-s -w' -gcflags 'github.com/...=-N -l -dwarf=false' \
		github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION) 2>&1 | sed '/^go: downloading/d'

test-guest: compile setup
	@$(call on_kernels,$(KERNELS),$(GUEST_PACKAGES))
	@$(DONE)

test-card: compile setup
	@$(call on_cards,$(CARD_RUNS),-short $(CARD_PACKAGES))
	@$(DONE)

# The tests of make dist need the other architecture.
test-native: compile-cross setup
	@status=0; $(IN_TURN) $(GO_TEST) $(NATIVE_PACKAGES) || status=1; \
		$(if $(BENCH_PACKAGES),CGO_ENABLED=1 $(IN_TURN) env -C bench $(GO_TEST) $(BENCH_PACKAGES) || status=1;) exit $$status
	@$(DONE)

test-race: compile-race setup
	@export CGO_ENABLED=1; failed=0; $(IN_TURN) $(GO_TEST) -race -short $(filter-out $(NO_RACE),$(NATIVE_PACKAGES)) || failed=1; \
		($(call on_kernels,$(RACE_KERNELS),-race -short $(filter-out $(NO_RACE),$(GUEST_PACKAGES)))) && exit $$failed
	@$(DONE)

soak: soak-faults soak-card

soak-card: compile setup
	@failed=0; ($(call on_cards,$(SOAK_CARD_RUNS),-short $(filter-out $(CARD_ONLY),$(CARD_PACKAGES)))) || failed=1; \
		($(call on_cards,$(SOAK_CARD_RUNS),$(CARD_ONLY))) && exit $$failed

soak-faults: compile setup
	@export GOVERBS_SOAK=1; $(call on_kernels,$(KERNELS),-p 1 -v -timeout 3h -run '^TestSoak' $(call folders,^func TestSoak,.))

fuzz: compile setup
	@grep -ro --include='*_test.go' --exclude-dir=testdata '^func Fuzz[A-Za-z0-9_]*' . | while IFS=': ' read -r file _ target; do \
		echo "== $$target in $${file%/*}"; \
		$(IN_TURN) env -C $${file%/*} $(GO_TEST) -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZTIME) </dev/null; \
	done

bench: compile setup
	CGO_ENABLED=1 $(IN_TURN) go run -C bench .

dist:
	for arch in amd64 arm64; do \
		GOOS=linux GOARCH=$$arch GOAMD64=v1 GOARM64=v8.0 $(STATIC) -o $(DIST)/rpctool-linux-$$arch ./cmd/rpctool; \
	done
	cd $(DIST) && sha256sum rpctool-linux-* | tee SHA256SUMS

clean:
	rm -rf bin dist
