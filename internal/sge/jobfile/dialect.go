package jobfile

// Dialect is a product and release of Grid Engine, as far as they differ for us.
type Dialect string

// The dialects. The zero value is a product that is not recognised.
const (
	SonOfGridEngine Dialect = "Son of Grid Engine 8.1"
	OpenCluster90   Dialect = "Open Cluster Scheduler 9.0"
	OpenCluster91   Dialect = "Open Cluster Scheduler 9.1"
)

// IsOpenCluster reports whether the dialect is a release of Open Cluster Scheduler.
func (d Dialect) IsOpenCluster() bool { return d == OpenCluster90 || d == OpenCluster91 }

// format is how a dialect writes a job file.
type format struct {
	dialect Dialect
	version uint32
	// layout lists the job's fields, the only ones that the file does not describe:
	// u number, U long number, s string, l list, o object, d double, - reference.
	layout string
	// The positions that differ: of the tasks in a job, and of the parallel environment in a task.
	jobTasks, taskEnvironment int
}

// formats lists the known ones. The first two have the same version, and only one of them reads a file to its end.
func formats() []format {
	const openCluster = "usullllllssssssusUUUsusussuuuuululllusouulllululslssllllllllls-lluUUulldddddduuu"
	return []format{
		{SonOfGridEngine, 0x10020000, "usullllllssssssusuuususussuuuuululllusouulllullllulsllssllllllllls-lluuuulldddddduuul", 64, 0},
		{OpenCluster90, 0x10020000, openCluster + "lsll", 60, 29},
		{OpenCluster91, 0x10021000, openCluster + "oslluuu", 60, 32},
	}
}

func (f format) kinds() (layout []kind) {
	kinds := map[rune]kind{'u': number, 'U': number64, 's': str, 'l': list, 'o': object, 'd': double, '-': reference}
	for _, letter := range f.layout {
		layout = append(layout, kinds[letter])
	}
	return layout
}
