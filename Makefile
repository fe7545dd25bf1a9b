# make            build everything into build/, laid out as it is installed
# make install    copy that to PREFIX (and DESTDIR)
# make demo       run GPU jobs on a disposable Grid Engine; demo-shell stays in it
# make test       unit and integration tests; lint, soak, bench and fuzz are described in docs/development.md

PREFIX  ?= /usr/local
BUILD   ?= build
GO      ?= go
GOARCH  ?= $(shell $(GO) env GOARCH 2>/dev/null)
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)

export CGO_CFLAGS = -O2 -Wno-deprecated-declarations

GO_LINK = -s -w -X github.com/gpulease/gpulease/internal/sys/install.Version=$(VERSION)
GOBUILD = $(GO) build -trimpath -buildvcs=false -ldflags '$(GO_LINK)'
# Only qwrap reads the Go runtime's variables, to pass on ignored and blocked signals; see internal/wrap/signals_exact.go.
GOBUILD_QWRAP = $(GO) build -trimpath -buildvcs=false -tags exactsignals -ldflags '$(GO_LINK) -checklinkname=0'
LIBEXEC = $(BUILD)/libexec/gpulease
SCRIPTS = $(shell git grep -lE '^\#!/bin/(ba)?sh|^\# shellcheck shell=' -- ':!*.go' ':!*.md' ':!Makefile')

.PHONY: build static nvmlprobe manual install demo demo-shell test lint soak test-mix bench fuzz clean

build: static nvmlprobe manual

static:
	CGO_ENABLED=0 GOARCH=$(GOARCH) $(GOBUILD) -o $(BUILD)/bin/ ./gpulease
	CGO_ENABLED=0 GOARCH=$(GOARCH) $(GOBUILD_QWRAP) -o $(BUILD)/bin/ ./qwrap
	CGO_ENABLED=0 GOARCH=$(GOARCH) $(GOBUILD) -o $(LIBEXEC)/ ./loadsensor ./prolog ./epilog
	@[ "$$(head -c 2 $(LIBEXEC)/launch 2>/dev/null)" != '#!' ] || rm $(LIBEXEC)/launch # go does not overwrite an earlier release's script
	CGO_ENABLED=0 GOARCH=$(GOARCH) $(GO) build -trimpath -buildvcs=false -buildmode=exe -ldflags '-s -w -E main.entry' -o $(LIBEXEC)/ ./launch
ifeq ($(GOARCH),amd64) # for jobs whose memory limit cannot be lifted; see launch/process.go
	CGO_ENABLED=0 GOARCH=386 $(GOBUILD) -o $(LIBEXEC)/prolog32 ./prolog
	CGO_ENABLED=0 GOARCH=386 $(GOBUILD) -o $(LIBEXEC)/epilog32 ./epilog
endif
	install -m 755 scripts/starter $(LIBEXEC)

nvmlprobe:
	@if command -v $(firstword $(CC)) >/dev/null; then \
		CGO_ENABLED=1 GOARCH=$(GOARCH) \
		$(GOBUILD) -o $(LIBEXEC)/ ./nvmlprobe; \
	else echo "no C compiler: nvmlprobe is left out, and nvidia-smi will serve"; fi

manual:
	@mkdir -p $(BUILD)
	cp -R gpulease/share $(BUILD)/

# Each file is renamed into place, so that an upgrade under running jobs never shows a hook half written.
install: build
	@set -e; umask 022; root='$(DESTDIR)$(PREFIX)'; \
	mkdir -p "$$root/bin" "$$root/libexec/gpulease" "$$root/share/gpulease"; \
	for file in $$(cd $(BUILD) && echo bin/* libexec/gpulease/*); do \
		install -m 755 $(BUILD)/$$file "$$root/$$file.new"; mv -f "$$root/$$file.new" "$$root/$$file"; \
	done; \
	for file in $$(cd $(BUILD) && find share -type f); do install -D -m 644 $(BUILD)/$$file "$$root/$$file"; done; \
	for file in profile.sh profile.csh apptainer.env; do \
		sed 's|@PREFIX@|$(PREFIX)|' scripts/$$file >"$$root/share/gpulease/$$file"; \
	done; \
	echo "installed in $$root"

demo: static
	@demo/run $(BUILD)

demo-shell: static
	@demo/run $(BUILD) --shell

test: build
	$(GO) test -race ./internal/... ./gpulease/...
	$(GO) test -count=1 -timeout 20m -parallel 6 ./integration/...

# golangci-lint's shared cache replays findings with the paths of another checkout, where it cannot see their nolint.
lint: export GOLANGCI_LINT_CACHE = $(abspath $(BUILD))/lint-cache$(CURDIR)
lint: lint-python
	test -z "$$(gofmt -l .)"
	$(GO) build ./...
	$(GO) vet ./...
	golangci-lint run
	shellcheck $(SCRIPTS)

SOAK_JOBS ?= 5000
SOAK_SEED ?= 1
soak: build
	$(GO) test -count=1 -timeout 2h -v -run '^TestSoak' ./integration -soak.jobs $(SOAK_JOBS) -soak.seed $(SOAK_SEED)

test-mix: build
	$(GO) test -count=1 -timeout 30m -v -run '^TestAMixOfRequests' ./integration -mix.jobs 300

bench: build
	$(GO) test -timeout 1h -p 1 -run '^$$' -bench . ./internal/...
	$(GO) test -timeout 1h -run '^$$' -bench . -benchtime 1x ./integration

# A count of inputs: with a duration, Go 1.26 now and then fails a correct target with "context deadline exceeded".
FUZZ_TIME ?= 100000x
fuzz:
	@set -e; for package in $$($(GO) list ./internal/...); do \
		for target in $$($(GO) test -list '^Fuzz' $$package | grep '^Fuzz'); do \
			echo "$$package $$target"; $(GO) test -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZ_TIME) $$package; \
		done; \
	done

clean:
	rm -rf $(BUILD) dist

-include gpu.mk
-include pbs.mk
-include ocs.mk
-include dist.mk
