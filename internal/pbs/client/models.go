package client

import (
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
)

// NamesOf lists the values of the model's resource that match a device.
func NamesOf(d gpu.Device) []string {
	names := ModelNames([]string{d.Model(), strings.Join(strings.Fields(d.Name), "_")}) // Tesla_T4, beside T4
	if d.Profile() != "" {
		names = append(names, d.Profile())
	}
	return names
}

// ModelNames adds "A100*" and "A100-SXM4*" to "A100-SXM4-40GB": the scheduler has no
// wildcards, and compares a request with each name as it stands.
func ModelNames(models []string) []string {
	var names []string
	for _, model := range models {
		model = strings.Map(func(r rune) rune {
			if r >= '0' && r <= '9' || r >= 'A' && r <= 'Z' || r >= 'a' && r <= 'z' || strings.ContainsRune("-_.", r) {
				return r
			}
			return '?' // which matches the character that PBS would misread
		}, model)
		names = append(names, model, model+"*")
		for i, c := range model {
			if i > 0 && (c == '-' || c == '_') {
				names = append(names, model[:i]+"*")
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}
