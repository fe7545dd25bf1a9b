package waiting

import (
	"context"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// patternMarks are the characters that make a name an expression.
const patternMarks = "*?[!|&("

// lists has the sorted members of host groups and access lists, by their names with the @.
type lists struct{ hosts, users map[string][]string }

// match is the outcome of a test that may lack its facts.
type match int

const (
	no match = iota
	unknown
	yes
)

func matchOf(truth bool) match {
	if truth {
		return yes
	}
	return no
}

func matches(pattern, name string) bool {
	return pattern == name || pattern == "*" || strings.ContainsAny(pattern, patternMarks) && gpu.Matches(pattern, name)
}

func (l lists) readHostGroup(ctx context.Context, c client.Client, name string) {
	if hosts, err := c.Words(ctx, "qconf", "-shgrp_resolved", name); err == nil {
		for i, host := range hosts {
			hosts[i] = install.ShortHost(host)
		}
		l.hosts[name] = slices.Sorted(slices.Values(hosts))
	}
}

func (l lists) readUsers(ctx context.Context, c client.Client, name string) {
	if list, err := c.Show(ctx, "-su", name[1:]); err == nil {
		l.users[name] = slices.Sorted(strings.FieldsSeq(strings.ReplaceAll(list.Get("entries"), ",", " ")))
	}
}

func (l lists) hasHost(entry string, q *instance) match {
	if !strings.HasPrefix(entry, "@") {
		short, _, _ := strings.Cut(entry, ".")
		return matchOf(matches(entry, q.host) || matches(entry, q.shortHost) || strings.EqualFold(short, q.shortHost))
	}
	hosts, known := l.hosts[entry]
	if !known {
		return unknown
	}
	_, found := slices.BinarySearch(hosts, q.shortHost)
	return matchOf(found)
}

// hasUser cannot tell for a list that names a Unix group, since qstat does not list a job's group.
func (l lists) hasUser(entry, user string) match {
	if !strings.HasPrefix(entry, "@") {
		return matchOf(matches(entry, user))
	}
	users, known := l.users[entry]
	_, found := slices.BinarySearch(users, user)
	if !found && (!known || slices.ContainsFunc(users, func(name string) bool { return name[0] == '@' })) {
		return unknown
	}
	return matchOf(found)
}
