package wrap

import (
	"errors"
	"os"
	"slices"
	"strconv"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// localRank is this process's number among its MPI job's on this host.
func localRank(environ []string) (rank int, found bool) {
	for _, name := range []string{
		"OMPI_COMM_WORLD_LOCAL_RANK", // Open MPI
		"MV2_COMM_WORLD_LOCAL_RANK",  // MVAPICH2
		"MVP_COMM_WORLD_LOCAL_RANK",  // MVAPICH 3
		"MPI_LOCALRANKID",            // Hydra: MPICH and Intel MPI
		"PALS_LOCAL_RANKID",          // Cray PALS
	} {
		value, _ := proc.Lookup(environ, name)
		if rank, err := strconv.Atoi(value); err == nil && rank >= 0 {
			return rank, true
		}
	}
	return 0, false
}

// runRank gives a rank one GPU of the allocation. It neither probes nor claims.
func (w Wrapper) runRank(path string) error {
	rank, found := localRank(w.Environ)
	if !found {
		return exit(StatusUsage, "--per-rank finds no local rank in the environment; start it with mpirun: mpirun qwrap --per-rank COMMAND")
	}
	all, j := ledger.Inherited(w.Environ), w.job()
	visible := ledger.ReadFilters(w.Vendor().Filters, w.Environ).Names
	// mpirun may have brought the first host's variables along. This host's ledger knows better.
	if ledger, err := w.Store.Read(); err == nil && !w.Inside() {
		if own := w.ownLease(&ledger, j); own != nil {
			all = own.For(os.Getpid()).Assignment
			// The job's own UUIDs stay as they are: under its MPS daemon, indices would be wrong.
			if len(visible) == 0 || slices.ContainsFunc(visible, func(name string) bool { return !slices.Contains(all.Names(), name) }) {
				visible = all.Visible
			}
		}
	}
	if len(visible) == 0 {
		return errors.New("--per-rank shares out an allocation, and this host has none; " +
			"ask the scheduler for GPUs, or put qwrap -n COUNT before mpirun")
	}
	one := pickOne(all, visible[rank%len(visible)])
	one.Alias, one.Filters = j.alias(), w.Vendor().Filters
	return Exec(path, w.arguments(one), one.Variables(w.Tree).Apply(w.commandEnviron(one)))
}

// pickOne is the part of an assignment that the runtime knows by one name.
func pickOne(all ledger.Assignment, name string) ledger.Assignment {
	i := max(slices.Index(all.Visible, name), slices.Index(all.Names(), name))
	if i >= 0 {
		one := all.One(i)
		one.Visible = ledger.List{name}
		return one
	}
	return ledger.Assignment{Visible: ledger.List{name}, Runtime: ledger.List{name}, CPUs: all.CPUs}
}
