package config

import (
	"reflect"
	"strings"
)

// Key describes one setting, for error messages and for the test of the manual.
type Key struct {
	Table, Name string
	kind        reflect.Type
}

// Keys lists every setting.
func Keys() []Key {
	var keys []Key
	for field := range reflect.TypeFor[Config]().Fields() {
		if field.Type.Kind() != reflect.Struct {
			keys = append(keys, Key{Name: field.Tag.Get("toml"), kind: field.Type})
			continue
		}
		for inner := range field.Type.Fields() {
			keys = append(keys, Key{Table: field.Tag.Get("toml"), Name: inner.Tag.Get("toml"), kind: inner.Type})
		}
	}
	return keys
}

// suggest names the known key or table that is nearest to an unknown one.
func suggest(unknown []string) string {
	name := strings.ToLower(unknown[len(unknown)-1])
	advice, nearest := "remove it, or see the configuration reference for the keys", 3
	consider := func(known, how string) {
		if d := distance(name, known); d < nearest {
			advice, nearest = how, d
		}
	}
	consider("hosts", `did you mean [hosts."GLOB"]?`)
	for _, key := range Keys() {
		if key.Table == "" {
			consider(key.Name, "did you mean "+key.Name+", above the first [table]?")
			continue
		}
		consider(key.Table, "did you mean ["+key.Table+"]?")
		consider(key.Name, "did you mean "+key.Name+", under ["+key.Table+"]?")
	}
	return advice
}

// expectation says how the value of a key is written, or nothing for an unknown key.
func expectation(name string) string {
	for _, key := range Keys() {
		if !strings.EqualFold(key.Name, name) {
			continue
		}
		switch {
		case key.kind.Kind() == reflect.Bool:
			return "set it once, to true or false, in lower case and without quotes"
		case key.kind == reflect.TypeFor[[]uint16]():
			return "set it once, to a list of numbers such as [48, 79]"
		case key.kind.Kind() == reflect.Slice:
			return `set it once, to a list such as ["a", "b"]`
		case key.kind == reflect.TypeFor[Nice]():
			return "set it once, to a number from 0 to 19"
		}
		return `set it once, with the value in straight double quotes`
	}
	return ""
}

// distance counts the edits that turn a into b.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range min(len(a), 64) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
