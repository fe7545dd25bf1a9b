// Package text escapes users' text (job names, commands, reasons) for terminals, logs and shells,
// and formats durations and counts.
package text

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// Plain makes s safe for one line of a terminal or a log: every character that does not
// print, line ends and escape codes included, becomes "?".
func Plain(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsGraphic(r) {
			return r
		}
		return '?'
	}, s)
}

// Cut shortens s to at most limit characters, ending with "…" if any were dropped.
func Cut(s string, limit int) string {
	runes := []rune(s)
	if len(runes) <= limit {
		return s
	}
	if limit < 1 {
		return ""
	}
	return string(runes[:limit-1]) + "…"
}

// Quote makes s one word of a POSIX shell.
func Quote(s string) string {
	const bare = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@%"
	if s != "" && strings.Trim(s, bare) == "" {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}

// Command writes a command line that can be pasted into a shell.
func Command(args ...string) string {
	words := make([]string, len(args))
	for i, arg := range args {
		words[i] = Quote(arg)
	}
	return strings.Join(words, " ")
}

// Age writes a duration in at most two units: 42s, 7m05s, 3h20m, 10d04h.
func Age(d time.Duration) string {
	s := int64(max(d, 0) / time.Second)
	switch {
	case s < 60:
		return strconv.FormatInt(s, 10) + "s"
	case s < 3600:
		return twoUnits(s/60, "m", s%60, "s")
	case s < 86400:
		return twoUnits(s/3600, "h", s%3600/60, "m")
	}
	return twoUnits(s/86400, "d", s%86400/3600, "h")
}

// twoUnits avoids fmt, since a usage report may print millions of durations.
func twoUnits(large int64, largeUnit string, small int64, smallUnit string) string {
	if small < 10 {
		largeUnit += "0"
	}
	return strconv.FormatInt(large, 10) + largeUnit + strconv.FormatInt(small, 10) + smallUnit
}

// Count writes "1 GPU" or "2 GPUs".
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// SomeOf names the first few, and counts the rest.
func SomeOf(names []string) string {
	const shown = 5
	if len(names) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
	}
	return strings.Join(names, ", ")
}

// Moment writes a time for people: 18:00:05 on the day of now, and else 2027-01-31 18:00.
func Moment(t, now time.Time) string {
	t = t.In(now.Location())
	if t.Format(time.DateOnly) == now.Format(time.DateOnly) {
		return t.Format(time.TimeOnly)
	}
	return t.Format("2006-01-02 15:04")
}

// Random is a word of n lower-case letters and digits, for a name that others cannot guess. The kernel seeds the generator.
func Random(n int) string {
	const letters = "abcdefghijklmnopqrstuvwxyz234567"
	word := make([]byte, n)
	for i := range word {
		word[i] = letters[rand.IntN(len(letters))]
	}
	return string(word)
}
