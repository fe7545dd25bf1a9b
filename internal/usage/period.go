package usage

import (
	"fmt"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
)

// ParseTime reads one end of a period: an age, a month, a date or a time.
// Without a time zone, that of now applies.
func ParseTime(s string, now time.Time) (time.Time, error) {
	var ago config.Duration
	if ago.UnmarshalText([]byte(s)) == nil {
		return now.Add(-ago.Duration), nil
	}
	stamp := strings.Replace(strings.ToUpper(strings.TrimSpace(s)), " ", "T", 1)
	for _, layout := range []string{"2006-01", time.DateOnly, "2006-01-02T15:04", "2006-01-02T15:04:05", time.RFC3339} {
		if t, err := time.ParseInLocation(layout, stamp, now.Location()); err == nil {
			return t, nil
		}
	}
	return time.Time{}, fmt.Errorf(`%q is no time; write an age such as "12h" or "30d", `+
		`or a date such as "2026-03", "2026-03-31" or "2026-03-31 18:00"`, s)
}
