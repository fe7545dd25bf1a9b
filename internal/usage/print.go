package usage

import (
	"bufio"
	"cmp"
	"encoding/csv"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/gpulease/gpulease/internal/sys/text"
)

// WriteTable writes the report for people, with a total.
func (r Report) WriteTable(w io.Writer) error {
	figures := []string{"GPU-HOURS", "IDLE", "EFFICIENCY", "PEAK MEMORY", "ENERGY", "WAITING", "TURNAROUND"}
	headings := append([]string{strings.ToUpper(string(r.By)), "JOBS"}, figures...)
	line := func(row *Row) []string {
		return tableLine(row, "", cmp.Or(*row.key(r.By), "(none)"), strconv.Itoa(row.Jobs))
	}
	total := tableLine(&r.Total, "", "total", strconv.Itoa(r.Total.Jobs))
	if r.By == ByJob {
		// The name comes last, where it can be whole without widening every line.
		headings = slices.Concat([]string{"JOB", "USER", "HOST"}, figures, []string{"NAME"})
		line = func(row *Row) []string { return tableLine(row, row.Name, row.Job, row.User, hostList(row.Hosts)) }
		total = tableLine(&r.Total, text.Count(r.Total.Jobs, "job"), "total", "", "")
	}
	out := columns{Writer: bufio.NewWriterSize(w, 64<<10)}
	out.add(headings)
	for cells := range formatRows(r.Rows, line) {
		out.add(cells)
	}
	out.add(total)
	out.write()
	return out.Flush()
}

// tableLine puts a row's figures between cells of users' text.
func tableLine(row *Row, last string, first ...string) []string {
	kwh := func(v float64) string { return energy(v * 1000 * joulesPerWh) }
	age := func(seconds float64) string { return text.Age(time.Duration(seconds) * time.Second) }
	peak := show(row.PeakMiB, memory)
	if row.PeakPercent != nil {
		peak += " (" + percent(*row.PeakPercent) + ")"
	}
	turnaround := show(row.Turnaround, age)
	if row.Running == row.Jobs && row.Jobs > 0 {
		turnaround = "running"
	}
	cells := make([]string, 0, len(first)+8)
	for _, cell := range first {
		cells = append(cells, text.Plain(cell))
	}
	return append(cells, hours(row.GPUHours), show(row.IdleHours, hours), show(row.Efficiency, percent), peak,
		show(row.KWh, kwh), show(row.Waiting, age), turnaround, text.Plain(last))
}

func hours(v float64) string {
	hundredths := int64(math.Round(min(v, figureLimit) * 100))
	return strconv.FormatInt(hundredths/100, 10) + "." + strconv.FormatInt(100+hundredths%100, 10)[1:]
}

// columns lines up cells. Unlike text/tabwriter, it keeps only some lines at a time, and its columns never shrink.
type columns struct {
	*bufio.Writer
	widths []int
	lines  [][]string
}

func (c *columns) add(cells []string) {
	const linesAtATime = 10_000
	if cells[len(cells)-1] == "" {
		cells = cells[:len(cells)-1]
	}
	c.widths = append(c.widths, make([]int, max(len(cells)-len(c.widths), 0))...)
	for i, cell := range cells {
		c.widths[i] = max(c.widths[i], utf8.RuneCountInString(cell))
	}
	c.lines = append(c.lines, cells)
	if len(c.lines) == linesAtATime {
		c.write()
	}
}

// write leaves an error to Flush.
func (c *columns) write() {
	for _, cells := range c.lines {
		line := c.AvailableBuffer()
		for i, cell := range cells[:len(cells)-1] {
			line = append(line, cell...)
			for range c.widths[i] + 2 - utf8.RuneCountInString(cell) {
				line = append(line, ' ')
			}
		}
		_, _ = c.Write(append(append(line, cells[len(cells)-1]...), '\n'))
	}
	c.lines = c.lines[:0]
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
	header = append(header, "gpu_hours", "efficiency_percent", "peak_memory_mib", "energy_kwh", "waiting_seconds", "turnaround_seconds",
		"idle_gpu_hours", "peak_memory_percent", "running")
	if r.By == ByJob {
		header = append(header, "project", "account", "group", "queue")
	}
	_ = out.Write(header) // a failed write is kept for out.Error
	for cells := range formatRows(r.Rows, r.csvLine) {
		_ = out.Write(cells)
	}
	out.Flush()
	return out.Error()
}

func (r Report) csvLine(row *Row) []string {
	figures := []string{
		csvNumber(&row.GPUHours), csvNumber(row.Efficiency), csvNumber(row.PeakMiB), csvNumber(row.KWh), csvNumber(row.Waiting),
		csvNumber(row.Turnaround), csvNumber(row.IdleHours), csvNumber(row.PeakPercent), strconv.Itoa(row.Running),
	}
	if r.By != ByJob {
		return append([]string{escapeFormula(*row.key(r.By)), strconv.Itoa(row.Jobs)}, figures...)
	}
	return slices.Concat([]string{
		escapeFormula(row.Job), escapeFormula(row.Name), escapeFormula(row.User), escapeFormula(strings.Join(row.Hosts, " ")),
		row.Started.Format(time.RFC3339), row.Ended.Format(time.RFC3339),
	}, figures, []string{escapeFormula(row.Project), escapeFormula(row.Account), escapeFormula(row.Group), escapeFormula(row.Queue)})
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

// WriteJSON writes the report as one object, with a line for each row. An unknown figure is null.
func (r Report) WriteJSON(w io.Writer) error {
	out := bufio.NewWriter(w)
	fmt.Fprintf(out, `{"version": %d, "by": %q, "rows": [`, version, r.By)
	separator := "\n"
	for line := range formatRows(r.Rows, toJSONLine) {
		if line.err != nil {
			return line.err
		}
		fmt.Fprintf(out, "%s%s", separator, line.data)
		separator = ",\n"
	}
	total, err := json.Marshal(r.Total)
	fmt.Fprintf(out, "\n], \"total\": %s}\n", total)
	return cmp.Or(err, out.Flush())
}

type jsonLine struct {
	data []byte
	err  error
}

func toJSONLine(row *Row) jsonLine {
	data, err := json.Marshal(row)
	return jsonLine{data, err}
}
