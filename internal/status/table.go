package status

import (
	"bufio"
	"bytes"
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const unknown = "?"

// row is a line of a table. Its state gives the colour, and its note goes on a line below.
type row struct {
	cells []string
	state gpu.State
	note  string
}

// Print writes the host's table.
func (r Report) Print(w io.Writer, now time.Time, colour bool) {
	free, pool := 0, 0
	rows := []row{{cells: []string{"GPU", "MODEL", "MEMORY", "UTIL", "PROCS", "STATE", "JOB", "USER", "AGE", "NAME"}}}
	for _, g := range r.GPUs {
		if !g.Excluded {
			pool++
		}
		if g.State == gpu.Free {
			free++
		}
		rows = append(rows, row{state: g.State, note: join(g.remark(), idleText(g.IdleSeconds)), cells: append([]string{
			g.Label, strings.TrimPrefix(g.Name, "NVIDIA "), memoryBar(g),
			number(g.Utilization, "%"), number(g.Processes, ""), string(g.State),
		}, append(g.Holders, Share{})[0].cells(now)...)})
		for _, other := range g.Holders[min(1, len(g.Holders)):] {
			rows = append(rows, row{cells: append(make([]string, 6), other.cells(now)...)})
		}
	}
	if len(r.GPUs) == 0 {
		fmt.Fprintf(w, "%s has no GPU. On a cluster, try: gpulease status --cluster\n", r.Host)
		return
	}
	fmt.Fprintf(w, "%s: %d of %s free\n", r.Host, free, text.Count(pool, "GPU"))
	printTable(w, rows, colour)
	printWaiters(w, r.Waiters, now)
	if len(r.Reservations) > 0 {
		fmt.Fprintln(w)
		PrintReservations(w, r.Reservations, now)
	}
}

// PrintReservations writes a table of them.
func PrintReservations(w io.Writer, all []Reservation, now time.Time) {
	rows := []row{{cells: []string{"RESERVATION", "GPU", "FOR", "FROM", "UNTIL", "NOTE"}}}
	for _, r := range all {
		rows = append(rows,
			row{cells: []string{r.ID, strings.Join(r.GPUs, ","), r.For, text.Moment(r.From, now), text.Moment(r.Until, now), r.Note}})
	}
	printTable(w, rows, false)
}

// leastIdle is the shortest idle time that a table shows.
const leastIdle = 5

func idleAge(seconds *int64) string {
	if seconds == nil || *seconds < leastIdle {
		return ""
	}
	return text.Age(time.Duration(*seconds) * time.Second)
}

func idleText(seconds *int64) string {
	if idleAge(seconds) == "" {
		return ""
	}
	return "idle for " + idleAge(seconds)
}

func ageSince(t, now time.Time) string {
	if t.IsZero() {
		return ""
	}
	return text.Age(now.Sub(t))
}

func (b Brief) memory() string {
	if b.MemoryTotalMiB == nil {
		return unknown
	}
	used := unknown
	if b.MemoryUsedMiB != nil {
		used = strconv.FormatFloat(float64(*b.MemoryUsedMiB)/1024, 'f', 1, 64)
	}
	return used + "/" + strconv.FormatInt((*b.MemoryTotalMiB+512)/1024, 10) + "G"
}

func (h BriefHolder) size() string {
	if h.MemoryMiB == nil {
		return ""
	}
	return "a share of " + gpu.Size(*h.MemoryMiB)
}

// join puts semicolons between the parts that are not empty.
func join(parts ...string) string {
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), "; ")
}

// Print writes the cluster's table.
func (c Cluster) Print(w io.Writer, now time.Time, colour bool) {
	count := map[gpu.State]int{}
	rows := []row{{cells: []string{"HOST", "GPU", "MODEL", "STATE", "JOB", "USER", "AGE", "MEMORY", "UTIL", "IDLE", "REASON"}}}
	for _, host := range c.Hosts {
		line := func(state gpu.State, reason string) row {
			return row{state: state, cells: []string{0: host.Name, 3: string(state), 10: reason}}
		}
		if host.Problem != "" {
			rows = append(rows, line(gpu.Unavailable, host.Problem))
		}
		for _, g := range host.GPUs {
			count[g.State]++
			first := BriefHolder{Job: g.Job, User: g.User}
			if len(g.Holders) > 0 {
				first = g.Holders[0]
			}
			rows = append(rows, row{state: g.State, cells: []string{
				host.Name, g.Label, g.Model, string(g.State), first.Job, first.User, ageSince(first.Since, now),
				g.memory(), number(g.Utilization, "%"), idleAge(g.IdleSeconds), g.Reason,
			}})
			for _, h := range g.Holders[min(1, len(g.Holders)):] {
				rows = append(rows, row{cells: []string{0: host.Name, 4: h.Job, h.User, ageSince(h.Since, now), 10: h.size()}})
			}
		}
		if host.Omitted > 0 {
			rows = append(rows, line("", fmt.Sprintf("%d more; run gpulease status on %s", host.Omitted, host.Name)))
		}
	}
	fmt.Fprintf(w, "%s: %d GPUs free, %d leased, %d busy, %d unavailable\n", text.Count(len(c.Hosts), "host"),
		count[gpu.Free], count[gpu.Leased], count[gpu.Busy], count[gpu.Unavailable])
	printTable(w, rows, colour)
	printWaiters(w, c.Waiting, now)
}

func (h Holder) cells(now time.Time) []string {
	job, age := h.Job, ageSince(h.Since, now)
	if h.PID != 0 {
		job = cmp.Or(job, "pid "+strconv.Itoa(h.PID))
	}
	name := h.JobName
	if h.Note != "" {
		name = "[" + h.Note + "] " + name
	}
	if h.PID != 0 && !h.Until.IsZero() {
		age += " (" + text.Age(h.Until.Sub(now)) + " left)"
	}
	return []string{job, h.User, age, name}
}

// cells puts a share's use and size before the holder's name.
func (s Share) cells(now time.Time) []string {
	switch {
	case s.UsedMiB != nil:
		s.JobName = fmt.Sprintf("[%.1f/%s] %s", float64(*s.UsedMiB)/1024, gpu.Size(*s.MemoryMiB), s.JobName)
	case s.MemoryMiB != nil:
		s.JobName = fmt.Sprintf("[?/%s] %s", gpu.Size(*s.MemoryMiB), s.JobName)
	}
	return s.Holder.cells(now)
}

func (w Waiter) remark(now time.Time) string {
	if !w.LatestStart.After(now) {
		return w.Reason
	}
	return join(w.Reason, "starts at "+text.Moment(w.LatestStart, now)+" at the latest")
}

func printWaiters(w io.Writer, waiters []Waiter, now time.Time) {
	if len(waiters) == 0 {
		return
	}
	rows := []row{{cells: []string{"WAITING", "GPUS", "JOB", "USER", "AGE", "NAME"}}}
	for i, waiter := range waiters {
		rows = append(rows, row{
			note: waiter.remark(now), cells: append([]string{strconv.Itoa(i + 1), strconv.Itoa(waiter.Count)}, waiter.cells(now)...),
		})
	}
	fmt.Fprintln(w)
	printTable(w, rows, false)
}

// printTable pads by hand, since text/tabwriter would count the colour codes as text.
func printTable(w io.Writer, rows []row, colour bool) {
	widths := make([]int, len(rows[0].cells))
	for _, r := range rows {
		for i, cell := range r.cells {
			r.cells[i] = text.Plain(cell)
			widths[i] = max(widths[i], utf8.RuneCountInString(r.cells[i]))
		}
	}
	codes := map[gpu.State]string{gpu.Free: "32", gpu.Leased: "36", gpu.Busy: "33", gpu.Unavailable: "31"}
	table := bufio.NewWriter(w)
	var line []byte
	for _, r := range rows {
		line = line[:0]
		for i, cell := range r.cells {
			padding := strings.Repeat(" ", widths[i]-utf8.RuneCountInString(cell)+2)
			if colour && rows[0].cells[i] == "STATE" && codes[r.state] != "" {
				cell = "\x1b[" + codes[r.state] + "m" + cell + "\x1b[0m"
			}
			line = append(append(line, cell...), padding...)
		}
		_, _ = table.Write(append(bytes.TrimRight(line, " "), '\n'))
		if r.note != "" {
			_, _ = table.WriteString(strings.Repeat(" ", widths[0]+2) + "^ " + text.Plain(r.note) + "\n")
		}
	}
	_ = table.Flush()
}

func number(n *int, unit string) string {
	if n == nil {
		return unknown
	}
	return strconv.Itoa(*n) + unit
}

// memoryBar shows the size that a request must name, which is the one under which the device is sold.
func memoryBar(g GPU) string {
	const width = 8
	usedMiB, totalMiB := g.MemoryUsedMiB, g.MemoryTotalMiB
	if totalMiB == nil || *totalMiB <= 0 {
		return unknown
	}
	total := float64(gpu.Device{Name: g.Name, MemoryTotalMiB: totalMiB}.NominalMiB()) / 1024
	if usedMiB == nil {
		return fmt.Sprintf("[%s] ?/%.0fG", strings.Repeat(unknown, width), total)
	}
	filled := int(min(max(*usedMiB*width+*totalMiB-1, 0) / *totalMiB, width))
	return fmt.Sprintf("[%s%s] %.1f/%.0fG", strings.Repeat("#", filled), strings.Repeat(".", width-filled), float64(*usedMiB)/1024, total)
}
