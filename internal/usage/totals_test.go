package usage

import (
	"fmt"
	"testing"
	"time"
)

func TestTotals(t *testing.T) {
	for want, gpus := range map[string][]GPU{
		"[]":                  nil,
		"[{gpu_seconds 200}]": {{Label: "0"}, {Label: "1"}},
		"[{gpu_seconds 25} {gpu_idle_seconds 10}]":                   {{Label: "0", Fraction: 0.25, IdleSeconds: new(40.0)}},
		"[{gpu_seconds 200} {gpu_idle_seconds 100} {gpu_joules 13}]": {{IdleSeconds: new(101.0), Joules: new(12.6)}, {}},
	} {
		r := Record{Started: time.Unix(1000, 0), Ended: time.Unix(1100, 0), GPUs: gpus}
		if got := fmt.Sprint(r.Totals("gpu")); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
