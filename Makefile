# make demo    a file there and back over RDMA, then latency and throughput
# make test    lint and all tests: those with RDMA on both kernels, and all again with -race
# make soak    the long fault tests
# make fuzz    every fuzz target, for FUZZTIME each
# make bench   the benchmarks beside their peers
# make dist    reproducible static binaries in dist/, with checksums
#
# GOVERBS_DEVICE=NAME uses a device of this host in place of a guest.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := build
.NOTPARALLEL:

KERNELS ?= $(or $(GOVERBS_KERNEL),$(if $(or $(GOVERBS_DEVICE),$(shell grep -qs '^12\.' /etc/debian_version || echo other)),host,6.1 6.12))
FUZZTIME ?= 10s
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)

MODULE := $(shell go list -m)
MODULES := . $(patsubst %/go.mod,%,$(wildcard */go.mod))
STATIC := CGO_ENABLED=0 go build -trimpath -buildvcs=false -ldflags '-s -w -X main.version=$(VERSION)'

LINT_VERSION := 2.15.0
LINT := $(if $(filter $(LINT_VERSION),$(shell golangci-lint version --short 2>/dev/null)),golangci-lint,$(CURDIR)/bin/golangci-lint)

# A package's tests run in a guest if they import testenv.
LIST_TESTS = go list -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}} {{join .TestImports " "}} {{join .XTestImports " "}} {{end}}' ./...
GUEST_PACKAGES = $(shell $(LIST_TESTS) | grep -F '$(MODULE)/testenv ' | cut -d' ' -f1)
NATIVE_PACKAGES = $(shell $(LIST_TESTS) | grep -vF '$(MODULE)/testenv ' | cut -d' ' -f1)

.PHONY: build setup demo test vet lint test-native test-guest test-race soak fuzz bench dist clean

build:
	$(STATIC) -o bin/ ./cmd/rpctool ./cmd/testenv

setup:
	@scripts/setup.sh test $(KERNELS)

demo: build
	@scripts/setup.sh demo $(GOVERBS_KERNEL)
	bin/testenv scripts/demo.sh bin/rpctool bin/rpctool

test: setup vet lint test-native test-guest test-race

# The build for the other architecture shares its compiled packages with make dist.
vet:
	for module in $(MODULES); do for arch in amd64 arm64; do \
		flags=; [[ $$arch == $$(go env GOHOSTARCH) ]] || flags=-trimpath; \
		(cd $$module; export GOARCH=$$arch; go build $$flags -o /dev/null ./...; go vet $$flags ./...); \
	done; done

lint: $(filter /%,$(LINT))
	for module in $(MODULES); do (cd $$module && $(LINT) run --config $(CURDIR)/.golangci.yml ./...); done

$(CURDIR)/bin/golangci-lint:
	GOBIN=$(CURDIR)/bin go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION)

test-native: setup
	go test $(NATIVE_PACKAGES)
	for module in $(filter-out .,$(MODULES)); do go test -C $$module ./...; done

test-guest: setup
	@for kernel in $(KERNELS); do echo "== kernel $$kernel"; GOVERBS_KERNEL=$$kernel go test $(GUEST_PACKAGES); done

test-race: setup
	go test -race -short $(NATIVE_PACKAGES)
	@for kernel in $(KERNELS); do echo "== kernel $$kernel, -race"; GOVERBS_KERNEL=$$kernel go test -race -short $(GUEST_PACKAGES); done

soak: setup
	@for kernel in $(KERNELS); do echo "== kernel $$kernel"; \
		GOVERBS_SOAK=1 GOVERBS_KERNEL=$$kernel go test -p 1 -v -timeout 3h -run '^TestSoak' \
			$$(grep -rl --include='*_test.go' '^func TestSoak' . | xargs dirname | sort -u); \
	done

fuzz:
	@grep -ro --include='*_test.go' '^func Fuzz[A-Za-z0-9_]*' . | while IFS=': ' read -r file _ target; do \
		echo "== $$target in $${file%/*}"; \
		go test -C $${file%/*} -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZTIME) </dev/null; \
	done

bench: setup
	cd bench && go run .

DIST ?= dist
dist:
	for arch in amd64 arm64; do \
		GOOS=linux GOARCH=$$arch GOAMD64=v1 GOARM64=v8.0 $(STATIC) -o $(DIST)/rpctool-linux-$$arch ./cmd/rpctool; \
	done
	cd $(DIST) && sha256sum rpctool-linux-* | tee SHA256SUMS

clean:
	rm -rf bin dist
