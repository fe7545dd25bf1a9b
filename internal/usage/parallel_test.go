package usage

import (
	"slices"
	"strconv"
	"testing"
)

func TestFormattedRowsKeepTheirOrder(t *testing.T) {
	for _, count := range []int{0, 1, 256, 257, 8 * 256, 10_000} {
		rows, want := make([]Row, count), make([]string, count)
		for i := range rows {
			rows[i].Jobs, want[i] = i, strconv.Itoa(i)
		}
		formatted := formatRows(slices.Values(rows), func(row *Row) string { return strconv.Itoa(row.Jobs) })
		if !slices.Equal(slices.Collect(formatted), want) {
			t.Errorf("%d rows did not come out in order", count)
		}
		for first := range formatted { // a reader may stop early
			if first != "0" {
				t.Errorf("the first of %d rows is %s", count, first)
			}
			break
		}
	}
}
