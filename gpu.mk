# make test-gpu          test gpulease on this host's GPUs; see docs/development.md
# make build-test-gpu    prepare that, so that it then needs no network, no Go and no compiler

GPU_TEST = $(BUILD)/test-gpu

.PHONY: test-gpu build-test-gpu gpu-test-programs

gpu-test-programs: build
	mkdir -p $(GPU_TEST)
	CGO_ENABLED=0 $(GO) test -c -o $(GPU_TEST)/gpu.test ./integration/gpu
	$(CC) -O2 -Wall -o $(GPU_TEST)/cuda integration/gpu/testdata/cuda.c -ldl
	$(CC) -O2 -Wall -o $(GPU_TEST)/hip integration/gpu/testdata/hip.c -ldl

build-test-gpu: gpu-test-programs
	demo/cell check

# PREBUILT=1 is for a host whose Go cannot build this tree.
test-gpu:
	@if [ -z '$(PREBUILT)' ] && command -v $(GO) >/dev/null; then $(MAKE) -s --no-print-directory gpu-test-programs; fi
	@[ -x $(GPU_TEST)/gpu.test ] || { echo "test-gpu: nothing is built; run make build-test-gpu on a machine with Go" >&2; exit 1; }
	@GPULEASE_PREBUILT=1 GPULEASE_PATIENCE=$${GPULEASE_PATIENCE:-1m} \
		$(GPU_TEST)/gpu.test -test.v -test.run '^TestHost$$' -test.timeout 290s \
		-gpu.cuda $(abspath $(GPU_TEST))/cuda -gpu.hip $(abspath $(GPU_TEST))/hip
