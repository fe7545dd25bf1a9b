package page

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/usage"
)

var users = []string{"alice", "bob", "carol", "dmitri", "eun-ji", "farid", "grace", "hiro", "ines", "jamal", "kofi", "lena"}

// sampleCluster has four kinds of host. The fourth has a fault, the tenth is down, and every 44th has 56 slices.
func sampleCluster(hosts int, now time.Time) (c status.Cluster) {
	random, job := rand.New(rand.NewPCG(1, 2)), 48200
	kinds := []struct {
		model string
		gib   int64
		count int
	}{{"H100_80GB_HBM3", 80, 8}, {"A100-SXM4-40GB", 40, 8}, {"L40S", 48, 8}, {"RTX_3090", 24, 4}}
	for n := range hosts {
		host, kind := status.Host{Name: fmt.Sprintf("gpu%02d", n+1), Reported: now}, kinds[n%len(kinds)]
		sliced := n%44 == 5
		if sliced {
			kind.model, kind.gib, kind.count = "A100-SXM4-80GB_MIG_1g.10gb", 10, 56
		}
		for i := range kind.count {
			g := status.Brief{
				Label: strconv.Itoa(i), Model: kind.model, State: gpu.Free,
				MemoryTotalMiB: new(kind.gib << 10), MemoryUsedMiB: new(int64(0)), Utilization: new(0),
			}
			if random.IntN(4) > 0 {
				job += 1 + random.IntN(9)
				since := now.Add(-time.Duration(200+random.IntN(2000)) * time.Minute)
				g.State, g.MemoryUsedMiB, g.Utilization = gpu.Leased, new(kind.gib*(200+random.Int64N(800))), new(55+random.IntN(46))
				g.Holders = []status.BriefHolder{{Job: strconv.Itoa(job), User: users[random.IntN(len(users))], Since: since}}
			}
			if g.State == gpu.Leased && !sliced && random.IntN(9) == 0 {
				g.Utilization, g.IdleSeconds = new(0), new(600+random.Int64N(10000))
			}
			if sliced {
				g.Label, g.Utilization = fmt.Sprintf("%d:%d", i/7, i%7), nil
			}
			host.GPUs = append(host.GPUs, g)
		}
		switch n {
		case 3:
			host.GPUs[1] = status.Brief{Label: "1", Model: kind.model, State: gpu.Unavailable, Fault: true, Reason: "Xid 79: fell off the bus"}
		case 9:
			host.Problem, host.GPUs = "the host is down", nil
		}
		c.Hosts = append(c.Hosts, host)
	}
	reasons := []string{"all fitting GPUs are taken", "over the quota of 8 GPUs", "waits for job 48211", "held by its owner"}
	for n := range hosts / 4 {
		holder := status.Holder{Job: strconv.Itoa(job + n + 1), JobName: "train", User: users[n%len(users)], Since: now.Add(-95 * time.Minute)}
		c.Waiting = append(c.Waiting, status.Waiter{Holder: holder, Count: 1 << (n % 4), Reason: reasons[n%len(reasons)]})
	}
	if len(c.Waiting) > 0 {
		c.Waiting[0].LatestStart = now.Add(3 * time.Hour)
	}
	return c
}

func sampleHistory(now time.Time) *usage.History {
	random, history := rand.New(rand.NewPCG(3, 4)), &usage.History{}
	for job := range 3000 {
		ended, held := now.Add(-time.Duration(random.IntN(28*24*60))*time.Minute), time.Duration(1+random.IntN(30))*time.Hour
		user := random.IntN(1 + random.IntN(len(users)))
		history.Add(usage.Record{
			Host: "gpu01", Job: strconv.Itoa(job), User: users[user], Started: ended.Add(-held), Ended: ended,
			GPUs: []usage.GPU{{Label: "0", IdleSeconds: new(held.Seconds() * random.Float64() * float64(1+user%4) / 6)}},
		})
	}
	return history
}

func samplePage(hosts int, now time.Time) *Page {
	p := ForCluster(sampleCluster(hosts, now), now)
	p.AddUse(sampleHistory(now), now)
	return p
}

// sampleHost is a shared machine. All that users can choose is set to name.
func sampleHost(name string, now time.Time) status.Report {
	card := func(label string, state gpu.State, used int64, load int, holders ...status.Share) status.GPU {
		return status.GPU{
			Label: label, Name: "NVIDIA GeForce RTX 4090", State: state, Holders: holders,
			MemoryTotalMiB: new(int64(24564)), MemoryUsedMiB: &used, Utilization: &load,
		}
	}
	command := status.Holder{User: name, PID: 4711, JobName: "/usr/bin/python3 --token secret", Note: name, Since: now.Add(-2 * time.Hour)}
	job := status.Holder{User: "bob", Job: "12.1", JobName: name, Since: now.Add(-time.Hour), Until: now.Add(time.Hour)}
	r := status.Report{
		Host: name,
		GPUs: []status.GPU{
			card("0", gpu.Leased, 12288, 0, status.Share{Holder: command}),
			card("1", gpu.Leased, 9000, 75, status.Share{Holder: job, MemoryMiB: new(int64(8192))},
				status.Share{Holder: command, MemoryMiB: new(int64(4096))}),
			card("2", gpu.Busy, 2000, 30), card("3", gpu.Free, 0, 0), card("4", gpu.Unavailable, 0, 0), card("5", gpu.Unavailable, 300, 2),
		},
		Waiters:      []status.Waiter{{Holder: command, Count: 2, Reason: name}},
		Reservations: []status.Reservation{{ID: "r1", GPUs: []string{"3"}, For: name, From: now, Until: now.Add(time.Hour), Note: name}},
	}
	r.GPUs[0].IdleSeconds, r.GPUs[2].Reason = new(int64(4000)), "used without qwrap by "+name
	r.GPUs[4].Fault, r.GPUs[4].Reason, r.GPUs[5].Excluded = true, "drained: "+name, true
	return r
}
