package setup

import (
	"fmt"
	"maps"
	"path/filepath"

	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
)

// undoRecord is what set-up found and cannot tell afterwards. It lies in the cell's common
// directory, where every manager finds it. An empty value means that there was none.
type undoRecord struct {
	Version    int               `json:"version"`
	Complexes  map[string]string `json:"complexes"`
	Capacities map[string]string `json:"capacities"` // by host
	// What set-up left, so that an undo can tell the site's later changes. Earlier releases did not save it.
	SetComplexes  map[string]string `json:"set_complexes,omitempty"`
	SetCapacities map[string]string `json:"set_capacities,omitempty"`
	// By host, the site's own value for the model, and the load_report_time that set-up has replaced.
	Labels      map[string]string `json:"labels,omitempty"`
	ReportTimes map[string]string `json:"report_times,omitempty"`
}

func (s Setup) undoFile() string {
	root, cell := cellOf(s.Client)
	return filepath.Join(root, cell, "common", "gpulease-"+string(s.Config.Resource)+".json")
}

func readUndoRecord(path string) (undoRecord, error) {
	none := func() map[string]string { return map[string]string{} }
	return plan.ReadUndoRecord(path, undoRecord{1, none(), none(), none(), none(), none(), none()})
}

func (r undoRecord) IsKnown() bool {
	return r.Version == 1 && r.Complexes != nil && r.Capacities != nil && r.SetComplexes != nil && r.SetCapacities != nil &&
		r.Labels != nil && r.ReportTimes != nil
}

// add records the site as it was, unless an earlier run has, and what is about to be set.
func (r undoRecord) add(at site, complexes client.Complexes, capacities map[string]string) {
	keepFirst := func(m map[string]string, key, value string) {
		if _, known := m[key]; !known {
			m[key] = value
		}
	}
	for _, entry := range complexes {
		name := entry.Name()
		isNew := at.complexes.Find(name) == nil || at.names.Counter(name) != ""
		if !isNew && at.names.Definitions(client.PerJob).Find(name) == nil {
			continue
		}
		have, wanted := at.complexes.Find(name), complexes.Find(name)
		keepFirst(r.Complexes, name, have.String())
		keepFirst(r.SetComplexes, name, wanted.String())
		if have.String() != wanted.String() {
			r.SetComplexes[name] = wanted.String()
		}
	}
	for _, h := range at.hosts {
		keepFirst(r.Capacities, h.name, h.capacities.Get(at.names.GPU))
		keepFirst(r.SetCapacities, h.name, h.capacities.Get(at.names.GPU))
		if label := h.capacities.Get(at.names.Model); label != "" && h.capacities.Get(at.names.Kinds) == "" {
			r.Labels[h.name] = label
		}
		if at.reportsTooRarely(h) {
			r.ReportTimes[h.name] = h.local.Get("load_report_time")
		}
	}
	maps.Copy(r.SetCapacities, capacities)
}

// remember adds to the undo record, if changes are made. Set-up works without one.
func (s Setup) remember(at site, complexes client.Complexes, capacities map[string]string) {
	if !s.Runner.Apply {
		return
	}
	r, err := readUndoRecord(s.undoFile())
	if err == nil {
		r.add(at, complexes, capacities)
		err = plan.WriteUndoRecord(s.undoFile(), r)
	}
	if err != nil {
		s.Runner.Note(fmt.Sprintf("--undo will leave the complexes and capacities in place, since their state cannot be saved: %v", err))
	}
}
