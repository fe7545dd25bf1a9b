package usage

import (
	"bufio"
	"encoding/csv"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/gpulease/gpulease/internal/sys/text"
)

// WriteTable writes the report for people, with a total.
func (r Report) WriteTable(w io.Writer) error {
	buffer := bufio.NewWriter(w)
	table := tabwriter.NewWriter(buffer, 0, 0, 2, ' ', 0)
	line := func(cells ...string) {
		for i, cell := range cells {
			cells[i] = text.Plain(cell)
		}
		fmt.Fprintln(table, strings.TrimRight(strings.Join(cells, "\t"), "\t"))
	}
	figures := func(row Row) []string {
		kwh := func(v float64) string { return energy(v * 1000 * joulesPerWh) }
		age := func(seconds float64) string { return text.Age(time.Duration(seconds) * time.Second) }
		return []string{fmt.Sprintf("%.2f", row.GPUHours), show(row.Efficiency, percent), show(row.PeakMiB, memory),
			show(row.KWh, kwh), show(row.Waiting, age), show(row.Turnaround, age)}
	}
	headings := []string{"GPU-HOURS", "EFFICIENCY", "PEAK MEMORY", "ENERGY", "WAITING", "TURNAROUND"}
	if r.By == ByJob {
		// The name comes last, where it can be whole without widening every line.
		line(append(append([]string{"JOB", "USER", "HOST"}, headings...), "NAME")...)
		for _, row := range r.Rows {
			line(append(append([]string{row.Job, row.User, hostList(row.Hosts)}, figures(row)...), row.Name)...)
		}
		line(append(append([]string{"total", "", ""}, figures(r.Total)...), text.Count(r.Total.Jobs, "job"))...)
	} else {
		line(append([]string{strings.ToUpper(string(r.By)), "JOBS"}, headings...)...)
		for _, row := range r.Rows {
			line(append([]string{row.User + row.Host, strconv.Itoa(row.Jobs)}, figures(row)...)...)
		}
		line(append([]string{"total", strconv.Itoa(r.Total.Jobs)}, figures(r.Total)...)...)
	}
	return errors.Join(table.Flush(), buffer.Flush())
}

func hostList(hosts []string) string {
	if len(hosts) > 2 {
		return fmt.Sprintf("%s+%d", hosts[0], len(hosts)-1)
	}
	return strings.Join(hosts, ",")
}

// WriteCSV writes the rows under a header, with no total. An unknown figure is an empty cell.
func (r Report) WriteCSV(w io.Writer) error {
	out := csv.NewWriter(w)
	header := []string{string(r.By), "jobs"}
	if r.By == ByJob {
		header = []string{"job", "name", "user", "hosts", "started", "ended"}
	}
	// A failed write is kept for out.Error.
	_ = out.Write(append(header, "gpu_hours", "efficiency_percent", "peak_memory_mib",
		"energy_kwh", "waiting_seconds", "turnaround_seconds"))
	for _, row := range r.Rows {
		cells := []string{escapeFormula(row.User + row.Host), strconv.Itoa(row.Jobs)}
		if r.By == ByJob {
			cells = []string{escapeFormula(row.Job), escapeFormula(row.Name), escapeFormula(row.User),
				escapeFormula(strings.Join(row.Hosts, " ")), row.Started.Format(time.RFC3339), row.Ended.Format(time.RFC3339)}
		}
		_ = out.Write(append(cells, csvNumber(&row.GPUHours), csvNumber(row.Efficiency), csvNumber(row.PeakMiB),
			csvNumber(row.KWh), csvNumber(row.Waiting), csvNumber(row.Turnaround)))
	}
	out.Flush()
	return out.Error()
}

// escapeFormula puts an apostrophe before text that a spreadsheet would run as a formula.
// Where the list separator is a semicolon, each one starts a cell too.
func escapeFormula(s string) string {
	parts := strings.Split(text.Plain(s), ";")
	for i, part := range parts {
		if strings.IndexAny(strings.TrimLeft(part, ` "`), "=+-@＝＋－＠") == 0 {
			parts[i] = "'" + part
		}
	}
	return strings.Join(parts, ";")
}

func csvNumber[T int64 | float64](v *T) string {
	if v == nil {
		return ""
	}
	return strconv.FormatFloat(float64(*v), 'f', -1, 64)
}

// WriteJSON writes the report as one object. An unknown figure is null.
func (r Report) WriteJSON(w io.Writer) error {
	out := json.NewEncoder(w)
	out.SetIndent("", "  ")
	return out.Encode(r)
}
