package integration

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
)

// splitCard is the one card whose MIG slices change.
var splitCard = soakCard{"node3", 6}

// soakConfig is what changes in the configuration. It holds for every host.
type soakConfig struct {
	shared, excluded []int
	more             string
}

// usualConfig is the one that set-up sees.
func usualConfig() soakConfig { return soakConfig{shared: []int{7}} }

// configure keeps each state directory below a small file system, from which it can be removed.
func (s *soak) configure(c soakConfig) {
	// The check also makes the hooks live long enough to be hit.
	settings := fmt.Sprintf("timeout = \"1s\"\n[health]\ncheck = %q\n[hosts.\"node*\"]\nstate_dir = %q\n[gpus]\n",
		s.Path("check"), s.stateDir("{host}"))
	for key, indices := range map[string][]int{"shared": c.shared, "exclude": c.excluded} {
		if len(indices) > 0 {
			settings += fmt.Sprintf("%s = %s\n", key, strings.ReplaceAll(fmt.Sprint(indices), " ", ","))
		}
	}
	s.Configure(settings + c.more)
	for _, card := range s.log.cards {
		s.keep(card, forShares, slices.Contains(c.shared, card.index))
		s.keep(card, forNobody, slices.Contains(c.excluded, card.index))
	}
}

func (s *soak) stateDir(host string) string { return s.Path("state", host, "run") }

// keep notes whether a card is kept for something from now on.
func (s *soak) keep(card soakCard, why keptFor, kept bool) {
	now := time.Now()
	i := slices.IndexFunc(s.log.kept, func(k keptCard) bool { return k.soakCard == card && k.why == why && k.has(now) })
	if kept && i < 0 {
		s.log.kept = append(s.log.kept, keptCard{card, span{now, now.AddDate(1, 0, 0)}, why})
	} else if !kept && i >= 0 {
		s.log.kept[i].to = now
	}
}

// reconfigure first breaks the file for a moment. It may then move the shares to a card that jobs hold whole.
func (s *soak) reconfigure(string) {
	s.Configure("[gpus")
	time.Sleep(300 * time.Millisecond)
	c := soakConfig{shared: []int{[]int{4, 7}[s.count["configurations"]%2]}}
	if s.random.IntN(3) == 0 {
		c.excluded = []int{s.random.IntN(4)}
	}
	c.more = fmt.Sprintf("[job]\nuuids = %t\nkill_leftovers = %t\n[qwrap]\norder = %q",
		s.random.IntN(2) == 0, s.random.IntN(2) == 0, []string{"fair", "arrival"}[s.random.IntN(2)])
	s.configure(c)
}

// split gives splitCard two new slices, or makes it whole, whoever has it. A driver allows that while no program has it open.
func (s *soak) split(split bool) {
	s.layout++
	s.withDriver(splitCard.host, func() {
		card := &s.cards[splitCard.host][splitCard.index]
		card.MIG, card.Slices = split, nil
		for n := 0; split && n < 2; n++ {
			card.Slices = append(card.Slices, gpu.Device{
				UUID: fmt.Sprintf("MIG-%s-%d-%d-%d", splitCard.host, splitCard.index, s.layout, n), Name: card.Name + " MIG 1g.2gb",
				MemoryTotalMiB: new(int64(2048)), MemoryUsedMiB: new(int64(0)), Processes: []gpu.Process{},
			})
		}
	})
	s.keep(splitCard, forSlices, split)
}

// reserve keeps a card for alice for a few seconds, in which she uses it. Another fault may make the command fail.
func (s *soak) reserve(host string) {
	const length = 6 * time.Second
	card, asked := soakCard{host, s.random.IntN(soakGPUs)}, time.Now()
	if _, err := s.On(host).Run("gpulease", "reserve", fmt.Sprint(card.index), "--for", "alice", "--until", length.String()); err != nil {
		s.count["reservations refused"]++
		return
	}
	s.log.kept = append(s.log.kept, keptCard{card, span{time.Now(), asked.Add(length - time.Second)}, forReservation})
	s.background.Go(func() {
		if _, err := s.On(host).As("alice").Run("qwrap", "--timeout", "4s", "--gpu", fmt.Sprint(card.index), s.run, "1"); err == nil {
			s.countLater("qwrap: in a reservation")
		}
	})
}

// suspend stops two of a host's jobs, at whatever step they are. tend lets them go on.
func (s *soak) suspend(host string) {
	var jobs []string
	for line := range strings.Lines(s.Root().Must("qstat", "-u", "*", "-s", "r", "-q", "all.q@"+host)) {
		if f := strings.Fields(line); len(f) > 4 && strings.HasSuffix(f[4], "r") && len(jobs) < 2 {
			jobs = append(jobs, f[0])
		}
	}
	if len(jobs) > 0 {
		out, _ := s.Root().Run("qmod", "-sj", strings.Join(jobs, ","))
		s.count["jobs suspended"] += strings.Count(out, "suspended job")
		s.resumeAt = time.Now().Add(4 * time.Second)
	}
}

// upgrade replaces the first release while its jobs and qwraps run and others wait. On each host, one job and
// one qwrap stay until the signal "old".
func (s *soak) upgrade() {
	for _, host := range s.Hosts {
		s.submit(submission{soakJob{count: 1}, fmt.Sprintf("-q all.q@%s %s until old", host, s.run)})
		s.background.Go(func() { _, _ = s.On(host).As("alice").Run("qwrap", "--timeout", "1m", s.run, "until", "old") })
	}
	s.topUp(min(*soakJobs/5, mostWaiting-len(s.Hosts)), false)
	s.Await("the first release to run jobs", func() bool { return len(s.Starts("")) > len(s.log.jobs)/2 })
	s.Reinstall()
	s.Await("set-up to take the hosts for upgraded", func() bool {
		_, err := s.Root().Run("gpulease", "setup", "sge", "--queue", "all.q", "--apply")
		return err == nil
	})
	s.configure(usualConfig())
	s.Await("set-up to see the cards for shares", func() bool {
		_, _ = s.Root().Run("gpulease", "setup", "sge", "--queue", "all.q", "--apply")
		return strings.Count(s.Root().Must("qhost", "-F", "gpu_share"), "hc:gpu_share=4") == len(s.Hosts)
	})
}
