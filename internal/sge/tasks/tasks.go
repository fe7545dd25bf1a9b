// Package tasks is the task server: the part of the sensor that serves parallel jobs.
package tasks

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sge/job"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
	"github.com/gpulease/gpulease/internal/sys/watch"
)

// No hook runs for the tasks of a parallel job (qrsh -inherit), nor on its other hosts.
// So the sensor, which is root, leases each host's GPUs when the job's directory appears,
// and answers each task in the task's own directory, where the starter waits.
const (
	// answerFile is shell code: the task's variables, or why it must not start.
	answerFile = "gpulease.env"
	// workingFile tells the starter that a sensor has seen the task, and is worth a long wait.
	workingFile = "gpulease.wait"
	runFile     = "gpulease.run"

	shortPause = 10 * time.Millisecond
	longPause  = 2 * time.Second
	lookPause  = 20 * time.Second
	// taskPatience is how long a task waits for GPUs that cannot be had. There is
	// no way to requeue a job from here, so after that the task fails, with the reason.
	taskPatience = 30 * time.Second
)

// Server is the task server of an execd.
type Server struct {
	Execd string
	// beat is when it last looked for jobs, and failed when a part of it last did, both as uptime.
	beat, failed atomic.Int64
}

// Run follows each job on this host for as long as its directory exists.
func (s *Server) Run(ctx context.Context) {
	dirs := watch.New(watch.Subdirectories)
	defer dirs.Close()
	following := map[string]chan struct{}{}
	s.keepRunning(ctx, "watching for parallel jobs", func() { s.watch(ctx, dirs, following) })
}

// keepRunning starts a part again until it returns by itself.
func (s *Server) keepRunning(ctx context.Context, what string, part func()) {
	for ctx.Err() == nil && !syslog.Survive(what, part) {
		s.failed.Store(int64(proc.Uptime()))
		time.Sleep(longPause)
	}
}

// Problem says why tasks would wait for an answer in vain.
func (s *Server) Problem() error {
	since := func(moment *atomic.Int64) time.Duration { return proc.Uptime() - time.Duration(moment.Load()) }
	if s.failed.Load() != 0 && since(&s.failed) < 3*longPause || s.beat.Load() != 0 && since(&s.beat) > 3*lookPause {
		return errors.New("the sensor's task server fails, so parallel jobs could not start; " +
			"see syslog, then kill the sensor to restart it")
	}
	return nil
}

func (s *Server) watch(ctx context.Context, dirs *watch.Dirs, following map[string]chan struct{}) {
	active := filepath.Join(s.Execd, client.ActiveJobs)
	for {
		s.beat.Store(int64(proc.Uptime()))
		pause := lookPause
		if !dirs.Add(active) {
			pause = time.Second
		}
		present := subdirectories(active)
		for _, dir := range present {
			if spool, err := job.ParseSpool(dir); err == nil && following[dir] == nil {
				f, wake := &follower{Spool: spool, found: time.Now()}, make(chan struct{}, 1)
				following[dir] = wake
				go s.keepRunning(ctx, "serving job "+spool.ID(), func() { f.follow(ctx, dirs, wake) })
			}
		}
		for dir, wake := range following {
			if !slices.Contains(present, dir) {
				close(wake)
				delete(following, dir)
			} else if len(wake) == 0 {
				wake <- struct{}{}
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-dirs.Changed:
		case <-time.After(pause):
		}
	}
}

func subdirectories(dir string) (found []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			found = append(found, filepath.Join(dir, entry.Name()))
		}
	}
	return found
}

// follow serves one job until wake is closed.
func (s *follower) follow(ctx context.Context, dirs *watch.Dirs, wake <-chan struct{}) {
	for alive := true; alive; {
		pause := s.serve(ctx)
		if pause == 0 && s.role != serial && s.role != absent && !dirs.Add(s.Dir) {
			pause = time.Second
		} else if pause == 0 && len(s.unanswered()) > 0 {
			pause = shortPause // it came before the watch
		}
		var again <-chan time.Time
		if pause > 0 {
			again = time.After(pause)
		}
		select {
		case <-ctx.Done():
			return
		case _, alive = <-wake:
		case <-again:
		}
	}
	s.release(ctx)
}

func (s *follower) unanswered() (tasks []string) {
	for _, dir := range subdirectories(s.Dir) {
		if _, err := os.Stat(filepath.Join(dir, answerFile)); errors.Is(err, fs.ErrNotExist) {
			tasks = append(tasks, dir)
		}
	}
	return tasks
}

// serve does what is due. It returns when to come again, or 0 to wait for a change.
func (s *follower) serve(ctx context.Context) time.Duration {
	s.checkPresence(ctx)
	tasks := s.unanswered()
	s.findRole(len(tasks) > 0)
	if s.role == undecided {
		return min(max(time.Since(s.found)/2, shortPause), longPause)
	}
	if len(tasks) == 0 && (s.role != guest || s.lease != nil || s.unmanaged) {
		return 0
	}
	for _, task := range tasks {
		_ = job.WriteTo(task, workingFile, "")
	}
	h, err := job.OpenHook(s.Execd())
	if err == nil {
		err = s.findLease(ctx, h)
	}
	if err != nil && s.failing.IsZero() {
		s.failing = time.Now()
	}
	if err != nil && (len(tasks) == 0 || time.Since(s.failing) < taskPatience) {
		return longPause
	}
	pause := time.Duration(0)
	for _, task := range tasks {
		answer, ready := s.answer(ctx, h, task, err)
		if !ready {
			pause = min(max(age(task)/2, shortPause), longPause)
		} else if job.WriteTo(task, answerFile, answer) != nil {
			pause = longPause
		}
	}
	return pause
}

// answer admits a task once its shepherd is there.
func (s *follower) answer(ctx context.Context, h hook.Hook, task string, refusal error) (code string, ready bool) {
	if refusal == nil && s.lease != nil {
		data, _ := files.Read(filepath.Join(task, "pid"), 64)
		pid, _ := strconv.Atoi(strings.TrimSpace(string(data)))
		shepherd, err := proc.Stat(pid)
		if err != nil || !job.IsShepherd(shepherd) {
			return "", false
		}
		refusal = job.CheckConfinement(h.Config, task)
		if refusal == nil {
			refusal = h.Admit(ctx, s.lease, pid, job.MarksOf(task, shepherd.ID))
		}
	}
	return s.formatAnswer(h, refusal), true
}

func (s *follower) formatAnswer(h hook.Hook, refusal error) (code string) {
	if refusal != nil {
		return "refusal=" + text.Quote(text.Plain(refusal.Error())) + "\n"
	}
	if s.lease != nil {
		v := job.Variables(h, *s.lease, s.booking, s.line)
		for _, variable := range v.Set {
			code += "export " + text.Quote(variable) + "\n"
		}
		for _, variable := range v.Defaults {
			name, _, _ := strings.Cut(variable, "=")
			code += "[[ ${" + name + "+set} ]] || export " + text.Quote(variable) + "\n"
		}
		for _, name := range v.Remove {
			code += "unset " + name + "\n"
		}
	}
	return code
}

func age(path string) time.Duration {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	return time.Since(info.ModTime())
}
