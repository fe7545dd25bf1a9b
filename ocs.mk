# make test-ocs SGE_ROOT=/opt/ocs    run the tests on private cells, made from that Open Cluster Scheduler 9; takes root

# Its own tests, and those of every Grid Engine that depend most on the product.
OCS_JOBS  = ANameNever|ASuspendedJob|ADirectoryThat|AJobThatSystemd|AConfinedJob|EveryEnding|OrdinaryJobs
OCS_HEAD  = WhyAJob|AnIdleJobIs|AManagerDrains|AJobIsCounted|Policy|AKilledLauncher|NoVariableActs
OCS_TESTS ?= ^Test(OCS|$(OCS_JOBS)|$(OCS_HEAD)|EachHostLeases|ThePreemption|QwrapNames|UndoClears)

.PHONY: test-ocs

test-ocs: export GPULEASE_OCS = $(abspath $(SGE_ROOT))
test-ocs: build
	@integration/ocs/cell.sh check || { echo "name its installation: make test-ocs SGE_ROOT=/opt/ocs" >&2; exit 1; }
	$(GO) test -count=1 -timeout 30m -parallel 3 -v -run '$(OCS_TESTS)' ./integration
