package config

import (
	"strings"
	"testing"
	"time"
)

func someMorning() time.Time { return time.Date(2026, 3, 1, 8, 0, 0, 0, time.UTC) }

func TestParsePast(t *testing.T) {
	now := someMorning().In(time.FixedZone("", 3600))
	for s, want := range map[string]string{
		"7D": "2026-02-22T08:00:00Z", "90m": "2026-03-01T06:30:00Z", "2026-02": "2026-01-31T23:00:00Z",
		" 2026-02-03": "2026-02-02T23:00:00Z", "2026-02-03 18:00": "2026-02-03T17:00:00Z", "2026-02-03t18:00:05z": "2026-02-03T18:00:05Z",
	} {
		if got, err := ParsePast(s, now); err != nil || got.UTC().Format(time.RFC3339) != want {
			t.Errorf("%q: got %v, %v; want %s", s, got, err, want)
		}
	}
}

func FuzzParsePast(f *testing.F) {
	for _, seed := range []string{"7", "7d", "-1h", "2026-02-30", "2026-02-03 18:00"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, s string) {
		_, _ = ParseFuture(s, someMorning())
		got, err := ParsePast(s, someMorning())
		if err == nil && got.After(someMorning()) && !strings.Contains(s, "-") {
			t.Errorf("the age %q lies in the future", s)
		}
	})
}

func TestParseFuture(t *testing.T) {
	for s, want := range map[string]string{
		"Now": "03-01 08:00:00", "+2h": "03-01 10:00:00", "1d": "03-02 08:00:00", "18:00": "03-01 18:00:00", "7:30": "03-02 07:30:00",
		"2026-03-31 18:00:05": "03-31 18:00:05", "2026-04-01": "04-01 00:00:00",
	} {
		if got, err := ParseFuture(s, someMorning()); err != nil || got.Format("01-02 15:04:05") != want {
			t.Errorf("%q: got %v, %v; want %s", s, got, err, want)
		}
	}
	if _, err := ParseFuture("soon", someMorning()); err == nil {
		t.Error("soon is a time")
	}
}
