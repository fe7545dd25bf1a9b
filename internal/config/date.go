package config

import (
	"fmt"
	"strings"
	"time"
)

// ParseDate reads a month, a date, or a date with a time. Without a time zone, it takes zone.
func ParseDate(s string, zone *time.Location) (t time.Time, ok bool) {
	stamp := strings.Replace(strings.ToUpper(strings.TrimSpace(s)), " ", "T", 1)
	for _, layout := range []string{"2006-01", time.DateOnly, "2006-01-02T15:04", "2006-01-02T15:04:05", time.RFC3339} {
		if t, err := time.ParseInLocation(layout, stamp, zone); err == nil {
			return t, true
		}
	}
	return time.Time{}, false
}

// ParsePast reads an age, or what ParseDate does.
func ParsePast(s string, now time.Time) (time.Time, error) {
	var ago Duration
	if ago.UnmarshalText([]byte(s)) == nil {
		return now.Add(-ago.Duration), nil
	}
	if t, ok := ParseDate(s, now.Location()); ok {
		return t, nil
	}
	return time.Time{}, fmt.Errorf(`%q is no time; write an age such as "12h" or "30d", `+
		`or a date such as "2026-03", "2026-03-31" or "2026-03-31 18:00"`, s)
}

// ParseFuture reads "now", a length of time from start, the next time of day after start, or what ParseDate does.
func ParseFuture(s string, start time.Time) (time.Time, error) {
	var length Duration
	if length.UnmarshalText([]byte(strings.TrimPrefix(s, "+"))) == nil || strings.EqualFold(strings.TrimSpace(s), "now") {
		return start.Add(length.Duration), nil
	}
	for _, day := range []time.Time{start, start.AddDate(0, 0, 1)} {
		if t, ok := ParseDate(day.Format(time.DateOnly)+" "+strings.TrimSpace(s), start.Location()); ok && t.After(start) {
			return t, nil
		}
	}
	if t, ok := ParseDate(s, start.Location()); ok {
		return t, nil
	}
	return time.Time{}, fmt.Errorf(`%q is no time; write a length such as "8h", a time of day such as "18:00", `+
		`or a date such as "2027-01-31 18:00"`, s)
}
