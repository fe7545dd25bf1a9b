package setup

import "github.com/gpulease/gpulease/internal/usage"

// defineTotals adds the resources under which the hook reports a job's use of GPUs. No user can ask for them.
// Jobs run without them, so neither the review nor doctor looks for them, and one that the site has defined stays as it is.
func (p *planner) defineTotals() {
	for _, name := range usage.TotalNames(p.names.Count()) {
		if p.site.defined.Find(name).Values == nil && !p.site.inFile {
			p.define([]definition{{name, "long", "r", false}})
		}
	}
}
