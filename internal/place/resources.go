package place

// Resources names what gpulease defines in a scheduler. Its value is the consumable's name.
type Resources string

// Count is the number of GPUs.
func (r Resources) Count() string { return string(r) }

// Memory is the size of a GPU.
func (r Resources) Memory() string { return string(r) + "_mem" }

// Model is the kind of a GPU.
func (r Resources) Model() string { return string(r) + "_type" }

// Capability is the compute capability.
func (r Resources) Capability() string { return string(r) + "_cc" }

// State holds a host's report.
func (r Resources) State() string { return string(r) + "_state" }

// Kinds names what a host has, as Stocks.
func (r Resources) Kinds() string { return string(r) + "_kinds" }

// Share names the memory for shares.
func (r Resources) Share() string { return string(r) + "_share" }

// Counter returns the counter that a resource is, or nothing.
func (r Resources) Counter(name string) Counter { return ParseCounter(string(r), name) }
