package waiting

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
)

// taskRanges is a list such as 2-8:2,11.
type taskRanges []taskRange

type taskRange struct{ first, last, step int }

// parseTasks gives a job that is no array the task 1, as Grid Engine does.
func parseTasks(list string) (all taskRanges) {
	number := func(digits string) int {
		n, _ := strconv.ParseInt(digits, 10, 32)
		return int(max(n, 0))
	}
	for part := range strings.SplitSeq(cmp.Or(list, "1"), ",") {
		ends, step, _ := strings.Cut(part, ":")
		first, last, _ := strings.Cut(ends, "-")
		all = append(all, taskRange{number(first), max(number(first), number(last)), max(number(step), 1)})
	}
	return all
}

func (t taskRanges) first() int { return t[0].first }

func (t taskRanges) has(task int) bool {
	return slices.ContainsFunc(t, func(r taskRange) bool { return task >= r.first && task <= r.last && (task-r.first)%r.step == 0 })
}

func (t taskRanges) count() (tasks int) {
	for _, r := range t {
		tasks += (r.last-r.first)/r.step + 1
	}
	return tasks
}
