package place

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
)

// Stock is a number of units of one kind.
type Stock struct {
	Kind  gpu.Kind
	Count int
	// ShareMiB is the largest share that one of them takes. It is 0 for units that are given out whole.
	ShareMiB int64
}

// Stocks is a host's units. Its text has a + for each, so that a glob can ask for at least so many:
//
//	/Tesla_T4:16G:7.5+++/Tesla_T4:16G:7.5:shared15109+
type Stocks []Stock

const sharedMark = ":shared"

// With adds one unit.
func (s Stocks) With(kind gpu.Kind, shareMiB int64) Stocks {
	i := slices.IndexFunc(s, func(old Stock) bool { return old.Kind == kind && (old.ShareMiB > 0) == (shareMiB > 0) })
	if i < 0 {
		return append(s, Stock{kind, 1, shareMiB})
	}
	s[i].Count, s[i].ShareMiB = s[i].Count+1, max(s[i].ShareMiB, shareMiB)
	return s
}

func (s Stocks) String() (text string) {
	for _, stock := range s {
		text += "/" + string(stock.Kind)
		if stock.ShareMiB > 0 {
			text += sharedMark + strconv.FormatInt(stock.ShareMiB, 10)
		}
		text += strings.Repeat("+", stock.Count)
	}
	if text == "" {
		return "/"
	}
	return text
}

// ParseStocks reads what String has written, and the globs of Pattern.
func ParseStocks(text string) (s Stocks) {
	for _, entry := range strings.Split(text, "/")[1:] {
		end := strings.IndexAny(entry+"*", "+*")
		kind, share, _ := strings.Cut(entry[:end], sharedMark)
		if strings.Contains(kind, ":") {
			mib, _ := strconv.ParseInt(share, 10, 64)
			s = append(s, Stock{gpu.Kind(kind), strings.Count(entry, "+"), mib})
		}
	}
	return s
}

// Where returns the stocks that pass a test.
func (s Stocks) Where(test func(Stock) bool) Stocks {
	return slices.DeleteFunc(slices.Clone(s), func(stock Stock) bool { return !test(stock) })
}

// Shared returns the stocks that are set aside for shares.
func (s Stocks) Shared() Stocks { return s.Where(func(stock Stock) bool { return stock.ShareMiB > 0 }) }

func (s Stocks) unshared() Stocks {
	return s.Where(func(stock Stock) bool { return stock.ShareMiB == 0 })
}

// Count is the number of units.
func (s Stocks) Count() (count int) {
	for _, stock := range s {
		count += stock.Count
	}
	return count
}

// Kinds lists each kind once.
func (s Stocks) Kinds() (kinds []gpu.Kind) {
	for _, stock := range s {
		kinds = append(kinds, stock.Kind)
	}
	return slices.Compact(slices.Sorted(slices.Values(kinds)))
}

// Mixed reports whether a scheduler's counts alone cannot tell if a job fits the host.
func (s Stocks) Mixed() bool {
	return len(s.Kinds()) > 1 || s.Shared().Count() > 1
}

// Serving returns the stocks that could serve a job's request, or nothing if together they could not.
func (s Stocks) Serving(r Request) Stocks {
	fitting := s.Where(func(stock Stock) bool {
		d := stock.Kind.Device()
		wrongUse := r.ShareMiB > stock.ShareMiB || r.ShareMiB == 0 && stock.ShareMiB > 0
		if wrongUse || len(r.Kinds) > 0 && !slices.Contains(r.Kinds, stock.Kind) {
			return false
		}
		filters := r
		filters.ShareMiB, filters.Kinds = 0, nil // a Kind's device has only what the filters need
		return filters.Fits(d)
	})
	if fitting.Count() < r.Count {
		return nil
	}
	return fitting
}

// ServingOnAny joins the stocks that could serve a request on each of a cluster's hosts.
func ServingOnAny(hosts []Stocks, r Request) (all Stocks) {
	for _, host := range hosts {
		all = append(all, host.Serving(r)...)
	}
	return all
}

// WhyNever says why none of a cluster's hosts could ever meet a job's request, with what they have. It is empty if one could.
func WhyNever(hosts []Stocks, r Request) string {
	var have []string
	for _, host := range hosts {
		if len(host.Serving(r)) > 0 {
			return ""
		}
		if len(host) > 0 {
			have = append(have, host.describe())
		}
	}
	const shown = 12
	have = slices.Compact(slices.Sorted(slices.Values(have)))
	if len(have) > shown {
		have = append(have[:shown], "more, which gpulease status --cluster shows")
	}
	if len(have) == 0 {
		have = []string{"no GPU"}
	}
	return fmt.Sprintf("no host has %s. The hosts have: %s", r.describe(), strings.Join(have, "; "))
}

func (s Stocks) describe() string {
	var parts []string
	for _, stock := range s {
		d := stock.Kind.Device()
		details := gpu.Size(d.NominalMiB())
		if d.Capability > 0 {
			details += fmt.Sprintf(", capability %.1f", d.Capability)
		}
		if stock.ShareMiB > 0 {
			details += ", for shares of up to " + gpu.Size(stock.ShareMiB)
		}
		parts = append(parts, fmt.Sprintf("%d %s (%s)", stock.Count, d.Model(), details))
	}
	return strings.Join(parts, " and ")
}

// Pattern is an expression for gpu.Matches. It matches the text of a host's free stocks when they can serve a job's request.
// Where it would grow too long, it leaves out the sets of the most kinds.
func Pattern(hosts []Stocks, r Request) string {
	var terms []string
	for _, host := range hosts {
		terms = append(terms, setsOf(host.Serving(r), r.Count)...)
	}
	slices.Sort(terms)
	terms = slices.Compact(terms)
	slices.SortStableFunc(terms, func(a, b string) int { return strings.Count(a, "&") - strings.Count(b, "&") })
	pattern := ""
	for _, term := range terms {
		if len(pattern)+len(term) < gpu.ExpressionLimit-1 {
			pattern += "|" + term
		}
	}
	return strings.TrimPrefix(pattern, "|")
}

// setsOf lists the ways to take count units from the stocks, each as globs that must all match.
func setsOf(s Stocks, count int) (terms []string) {
	const mostTerms = 100
	for n := min(count, s[:min(1, len(s))].Count()); n >= 0 && s.Count() >= count && len(terms) < mostTerms; n-- {
		glob := "*/" + string(s[0].Kind) + strings.Repeat("+", n) + "*"
		if s[0].ShareMiB > 0 {
			glob = "*/" + string(s[0].Kind) + sharedMark + "*"
		}
		if n == count {
			terms = append(terms, glob)
			continue
		}
		for _, rest := range setsOf(s[1:], count-n) {
			if n > 0 {
				rest = glob + "&" + rest
			}
			terms = append(terms, rest)
		}
	}
	return terms
}
