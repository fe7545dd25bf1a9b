package page

import (
	"maps"
	"math"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/usage"
)

// chartDays is the number of days in the chart. The last is today.
const chartDays = 28

// userUse has a user's GPU-hours for each day, and the idle ones among them.
type userUse struct {
	User  string    `json:"user"`
	Hours []float64 `json:"hours"`
	Idle  []float64 `json:"idle"`
}

// ChartStart is the midnight at which the chart of use begins.
func ChartStart(now time.Time) time.Time {
	return time.Date(now.Year(), now.Month(), now.Day()-chartDays+1, 0, 0, 0, 0, now.Location())
}

// AddUse charts the records. A nil history stands for records that could not be read.
func (p *Page) AddUse(history *usage.History, now time.Time) {
	p.RecordsMissing = history == nil || len(history.Problems) > 0
	if history == nil {
		return
	}
	midnights := []time.Time{ChartStart(now)}
	for day := range chartDays {
		p.Days = append(p.Days, midnights[day].Format(time.DateOnly))
		midnights = append(midnights, midnights[0].AddDate(0, 0, day+1))
	}
	users := history.Periods(midnights)
	for _, user := range slices.Sorted(maps.Keys(users)) {
		row := userUse{User: user}
		for _, day := range users[user] {
			row.Hours, row.Idle = append(row.Hours, round(day.Hours)), append(row.Idle, round(min(day.Idle, day.Hours)))
		}
		p.use = append(p.use, row)
	}
}

func round(hours float64) float64 { return math.Round(hours*1000) / 1000 }
