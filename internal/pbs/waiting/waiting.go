// Package waiting turns what PBS and TORQUE say of their jobs into the facts of package why. It is pure.
package waiting

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/text"
	"github.com/gpulease/gpulease/internal/why"
)

// Cluster sorts jobs, as qstat -f prints them, into those that run and those that wait.
func Cluster(hosts []why.Host, jobs client.Records, r place.Resources, now time.Time) why.Cluster {
	c := why.Cluster{Now: now, Hosts: hosts}
	for _, record := range jobs {
		job, state := requestOf(record, r), record.Values["job_state"]
		switch {
		case strings.ContainsAny(state, "RESU"):
			host, _, _ := strings.Cut(record.Values["exec_host"], "/")
			c.Running = append(c.Running, why.Run{
				ID: job.ID, User: job.User, Host: install.ShortHost(host), Request: job.Request, Limit: job.Limit,
				Since: cmp.Or(record.Time("stime"), record.Time("start_time")), Suspended: strings.ContainsAny(state, "SU"),
			})
		case strings.ContainsAny(state, "QWHTB") && (state != "B" || subjobs(record, "Queued") > 0):
			job.SentBack = cmp.Or(why.ParseRefusal(record.Values["alt_id"]), why.ParseRefusal(record.Values["comment"]))
			job.Stop, job.Remark = stopOf(record, job.SentBack != nil), remarkOf(record.Values["comment"], r)
			c.Waiting = append(c.Waiting, job)
		}
	}
	return c
}

// requestOf takes the chunks with the most GPUs for the whole job, since they are the hardest to place.
func requestOf(record client.Record, r place.Resources) why.Job {
	list := func(name string) string { return record.Values["Resource_List."+name] }
	job := why.Job{
		ID: record.Name, Name: record.Values["Job_Name"], User: record.Owner(), Submitted: record.Time("ctime"),
		Limit: parseWalltime(list("walltime")), Apart: strings.HasPrefix(list("place"), "scatter"),
	}
	chunks, resource := list("select"), r.Count()
	if chunks == "" { // TORQUE
		chunks, resource = list("nodes"), "gpus"
	}
	for _, chunk := range client.Split(chunks, '+') {
		fields := client.Split(chunk, ':')
		times := min(max(client.Number(fields[0]), 1), client.CountLimit)
		var part place.Request
		part.Count, _ = client.ParseCount(client.ValueOf(fields, resource))
		part.ShareMiB, _ = client.ParseSize(client.ValueOf(fields, r.Share()))
		part.Count = max(part.Count, int(min(part.ShareMiB, 1)))
		_ = client.Narrow(&part, r, fields) // the scheduler's comment tells of a value that cannot be read
		job.GPUs = min(job.GPUs+times*part.Count, client.CountLimit)
		if part.Count > job.Request.Count {
			job.Request, job.Parts = part, times
		}
	}
	if strings.HasPrefix(list("place"), "pack") && job.Request.ShareMiB == 0 {
		job.Request.Count, job.Parts = job.GPUs, 1
	}
	return job
}

// parseWalltime reads HOURS:MINUTES:SECONDS.
func parseWalltime(value string) time.Duration {
	limit, _ := time.ParseDuration(strings.Replace(strings.Replace(value, ":", "h", 1), ":", "m", 1) + "s")
	return max(limit, 0)
}

// subjobs counts those of an array that are in a state.
func subjobs(record client.Record, state string) int {
	_, rest, _ := strings.Cut(record.Values["array_state_count"], state+":")
	count, _, _ := strings.Cut(rest, " ")
	return client.Number(count)
}

var reservationQueue = regexp.MustCompile(`^[RSM][0-9]+$`)

// stopOf is nil for a job that the scheduler tries. A host that sends a job back also delays it for a moment.
func stopOf(record client.Record, sentBack bool) *why.Stop {
	values, id := record.Values, text.Quote(record.Name)
	state, holds := values["job_state"], values["Hold_Types"]
	most := client.Number(values["max_run_subjobs"])
	switch {
	case state == "H" && strings.Contains(holds, "u"):
		return &why.Stop{Kind: why.Held, Text: "by a user hold", Command: "qrls " + id}
	case state == "H" && strings.Contains(holds, "o"):
		return &why.Stop{Kind: why.Held, Text: "by an operator", Command: "ask an administrator for qrls -h o " + id}
	case state == "H" && len(dependencies(values["depend"])) > 0:
		return &why.Stop{
			Kind: why.Dependent, Text: text.SomeOf(dependencies(values["depend"])), Command: "qdel " + id + ", and submit it without -W depend",
		}
	case state == "H":
		return &why.Stop{Kind: why.Held, Text: "by the system or a manager", Command: "ask an administrator for qrls -h s " + id}
	case state == "W" && !sentBack:
		return &why.Stop{Kind: why.Delayed, Until: record.Time("Execution_Time"), Command: "qalter -a $(date +%Y%m%d%H%M) " + id}
	case most > 0 && subjobs(record, "Running") >= most:
		return &why.Stop{Kind: why.TaskLimit, Text: text.Count(most, "subjob"), Command: "qalter -W max_run_subjobs=NUMBER " + id}
	case reservationQueue.MatchString(values["queue"]):
		return &why.Stop{Kind: why.InReservation, Text: values["queue"], Command: "pbs_rstat -f " + values["queue"]}
	}
	return nil
}

// dependencies reads afterok:1.server@server:2.server@server,beforeany:3.server@server. Only "after" makes a job wait.
func dependencies(list string) (jobs []string) {
	for _, entry := range client.Items(list) {
		fields := strings.Split(entry, ":")
		for _, job := range fields[1:] {
			id, _, _ := strings.Cut(job, "@")
			if strings.HasPrefix(fields[0], "after") {
				jobs = append(jobs, "job "+id+" ("+fields[0]+")")
			}
		}
	}
	return jobs
}

// remarkOf reads the scheduler's comment. Its phrases are those of OpenPBS 23.
func remarkOf(comment string, r place.Resources) why.Remark {
	verdict, cause, _ := strings.Cut(comment, ": ")
	has := func(phrases ...string) bool {
		return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(cause, phrase) })
	}
	switch {
	case verdict != "Not Running" && verdict != "Can Never Run":
		return why.Remark{}
	case has("limit", "amount of queue resource", "amount of server resource"):
		return why.Remark{Kind: why.Quota, Text: cause}
	case has("top job", "strict sorted order", "starving"):
		return why.Remark{Kind: why.Behind, Text: cause}
	case has("Queue not", "edicated time", "primetime"), verdict == "Can Never Run" && !has("resource: "+r.Count(), "nodes"):
		return why.Remark{Kind: why.NotTried, Text: cause}
	}
	return why.Remark{Text: cause}
}
