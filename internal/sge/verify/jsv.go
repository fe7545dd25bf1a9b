package verify

import (
	"context"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// answerTime is half of what qsub waits for a JSV.
const answerTime = 5 * time.Second

// Answer is the JSV's reply to a job's parameters, which are lines of a name and a value.
func Answer(ctx context.Context, commands client.Client, cfg config.Config, parameters []byte) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	complexes, err := commands.Complexes(ctx)
	if err != nil {
		return "", err
	}
	p := client.ParseSettings(parameters)
	job := readJob(p, complexes)
	job.Implied = len(cfg.SGE.SlotQueues) > 0 || p.Get("master_l_hard")+p.Get("slave_l_hard") != ""
	if name := p.Get("pe_name"); name != "" && complexes.Find(string(cfg.Resource)).Consumption() == client.PerSlot {
		environment, _ := commands.Show(ctx, "-sp", name) // it fails for a pattern
		job.Slots, _ = strconv.Atoi(strings.Replace(environment.Get("allocation_rule"), "$pe_slots", p.Get("pe_min"), 1))
	}
	v, err := Cluster{Names: client.ComplexNames(cfg.Resource), Complexes: complexes}.Ask(ctx, commands, job, p.Get("q_hard"))
	if v.NoSuchModel && p.Get("CLIENT") == "qsub" && !job.Lasting {
		return v.hold(p.Get("ac")), err
	}
	return v.reply(), err
}

// hold keeps a batch job, so that its owner can change the model or wait for it. context is the job's -ac.
func (v Verdict) hold(context string) string {
	note := client.ContextName + "=" + client.HeldAtSubmission + "no host has that model of GPU"
	return warn(v.Refusal+". The job is held: change it with qalter and qrls, or delete it") +
		"PARAM h u\nPARAM ac " + strings.TrimPrefix(context+","+note, ",") + "\nRESULT STATE CORRECT\n"
}

// warn tells the submitter, or returns the line that does. qsub prints a JSV's messages on its standard output,
// where a script that uses -terse expects the job's number alone, and it fails if a JSV writes to its own standard error.
func warn(message string) (line string) {
	message = "gpulease: " + text.Plain(text.Cut(message, 1500)) + "\n"
	above := proc.Ancestors(os.Getppid())
	if i := slices.IndexFunc(above, func(p proc.Process) bool { return p.Name == "qsub" }); i >= 0 {
		if stderr := proc.OwnStderr(above[i].PID); stderr != nil {
			defer stderr.Close()
			_, _ = stderr.WriteString(message)
			return ""
		}
	}
	return "LOG WARNING " + message
}

func readJob(p client.Settings, complexes client.Complexes) Job {
	requests := func(list string) (all client.Settings) {
		for request := range strings.SplitSeq(list, ",") {
			name, value, hasValue := strings.Cut(request, "=")
			if i := slices.IndexFunc(complexes, func(e client.ComplexEntry) bool { return e.Shortcut() == name }); i >= 0 {
				name = complexes[i].Name()
			}
			if !hasValue {
				value = "TRUE"
			}
			if name != "" {
				all = append(all.With(name, ""), client.Setting{Name: name, Value: value})
			}
		}
		return all
	}
	reserved := p.Get("ar") != "" && p.Get("ar") != "0"
	return Job{
		Hard: requests(p.Get("l_hard")), Soft: requests(p.Get("l_soft")), NoCounters: reserved,
		Lasting: reserved || p.Get("R") == "y" || slices.Contains([]string{"e", "v", "w"}, p.Get("w")),
	}
}

func (v Verdict) reply() (lines string) {
	if v.Refusal != "" {
		return "RESULT STATE REJECT gpulease: " + text.Plain(text.Cut(v.Refusal, 1500)) + "\n"
	}
	if v.Warning != "" {
		return warn(v.Warning) + "RESULT STATE ACCEPT\n"
	}
	if v.Hard != nil {
		lines += "PARAM l_hard " + v.Hard.SortedPairs() + "\n"
	}
	if v.Soft != nil {
		lines += "PARAM l_soft " + v.Soft.SortedPairs() + "\n"
	}
	if lines == "" {
		return "RESULT STATE ACCEPT\n"
	}
	return lines + "RESULT STATE CORRECT\n"
}
