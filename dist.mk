# make dist   tarballs, deb and rpm packages in dist/; docs/install.md describes the variables

DIST       ?= dist
DIST_ARCHS ?= amd64 arm64
# The dot keeps Go's ./... out of it.
TOOLS      ?= $(CURDIR)/build/.tools

NFPM_VERSION = v2.48.0
NFPM        ?= $(TOOLS)/nfpm-$(NFPM_VERSION)/nfpm

.PHONY: dist nfpm

dist: nfpm
	@MAKE='$(MAKE)' GO='$(GO)' CC='$(CC)' NFPM='$(NFPM)' TOOLS='$(TOOLS)' packaging/dist '$(VERSION)' '$(DIST)' $(DIST_ARCHS)

nfpm:
	@command -v '$(NFPM)' >/dev/null || \
		GOARCH= GOBIN='$(TOOLS)/nfpm-$(NFPM_VERSION)' $(GO) install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)
