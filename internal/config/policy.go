package config

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Qwrap holds a site's rules for qwrap.
type Qwrap struct {
	AllowUnbooked bool              `toml:"allow_unbooked"`
	AllowShare    bool              `toml:"allow_share"`
	Order         Order             `toml:"order"`
	MaxGPUs       CountLimit        `toml:"max_gpus"`
	MaxTime       TimeLimit         `toml:"max_time"`
	Users         map[string]Limits `toml:"users"`
	Groups        map[string]Limits `toml:"groups"`
}

// Limits is how many GPUs one user may hold, and for how long.
type Limits struct {
	MaxGPUs CountLimit `toml:"max_gpus"`
	MaxTime TimeLimit  `toml:"max_time"`
}

// LimitsFor takes each limit from the user's own table, else from the most generous of the user's groups, else from [qwrap].
func (q Qwrap) LimitsFor(isUser, inGroup func(name string) bool) Limits {
	user, groups := mostGenerous(q.Users, isUser), mostGenerous(q.Groups, inGroup)
	return Limits{cmp.Or(user.MaxGPUs, groups.MaxGPUs, q.MaxGPUs), cmp.Or(user.MaxTime, groups.MaxTime, q.MaxTime)}
}

func mostGenerous(tables map[string]Limits, applies func(name string) bool) (most Limits) {
	for name, l := range tables {
		if !applies(name) {
			continue
		}
		if !most.MaxGPUs.Set || l.MaxGPUs.Set && most.MaxGPUs.IsBelow(cmp.Or(l.MaxGPUs.Count, math.MaxInt)) {
			most.MaxGPUs = l.MaxGPUs
		}
		if !most.MaxTime.Set || l.MaxTime.Set && most.MaxTime.IsBelow(cmp.Or(l.MaxTime.Duration, math.MaxInt64)) {
			most.MaxTime = l.MaxTime
		}
	}
	return most
}

// Reserve says which reservations users may make for themselves.
type Reserve struct {
	AllowUsers bool       `toml:"allow_users"`
	MaxGPUs    CountLimit `toml:"max_gpus"`
	MaxTime    TimeLimit  `toml:"max_time"`
	MaxAhead   TimeLimit  `toml:"max_ahead"`
}

// Idle says what happens to the holder of an idle GPU.
type Idle struct {
	WarnAfter      TimeLimit `toml:"warn_after"`
	EndAfter       TimeLimit `toml:"end_after"`
	Notify         Path      `toml:"notify"`
	DryRun         bool      `toml:"dry_run"`
	ExemptUsers    []Glob    `toml:"exempt_users"`
	ExemptGroups   []string  `toml:"exempt_groups"`
	ExemptQueues   []Glob    `toml:"exempt_queues"`
	ExemptProjects []Glob    `toml:"exempt_projects"`
}

// Order is the order in which qwrap's waiters are served.
type Order string

// The orders.
const (
	Fair    Order = "fair"
	Arrival Order = "arrival"
)

// UnmarshalText implements encoding.TextUnmarshaler.
func (o *Order) UnmarshalText(text []byte) error {
	*o = Order(strings.ToLower(strings.TrimSpace(string(text))))
	if *o != Fair && *o != Arrival {
		return fmt.Errorf(`%q is no order; write "fair" or "arrival"`, text)
	}
	return nil
}

func meansNoLimit(text []byte) bool {
	return slices.Contains([]string{"unlimited", "never", "none"}, strings.ToLower(strings.TrimSpace(string(text))))
}

// CountLimit is a positive number, or 0 for "unlimited". Set is false where the key is missing.
type CountLimit struct {
	Count int  `toml:"-"`
	Set   bool `toml:"-"`
}

// IsBelow reports whether n is over the limit.
func (l CountLimit) IsBelow(n int) bool { return l.Count > 0 && l.Count < n }

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *CountLimit) UnmarshalText(text []byte) error {
	n, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 16)
	if (err != nil || n < 1) && !meansNoLimit(text) {
		return fmt.Errorf(`%q is no limit; write a number from 1 up, or "unlimited"`, text)
	}
	*l = CountLimit{int(n), true}
	return nil
}

// TimeLimit is a Duration, or 0 for "unlimited" and "never". Set is false where the key is missing.
type TimeLimit struct {
	time.Duration `toml:"-"`
	Set           bool `toml:"-"`
}

// IsBelow reports whether d is over the limit.
func (l TimeLimit) IsBelow(d time.Duration) bool { return l.Duration > 0 && l.Duration < d }

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *TimeLimit) UnmarshalText(text []byte) error {
	var d Duration
	if err := d.UnmarshalText(text); err != nil && !meansNoLimit(text) {
		return err
	}
	*l = TimeLimit{d.Duration, true}
	return nil
}
