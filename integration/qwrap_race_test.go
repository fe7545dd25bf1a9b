package integration

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/wrap"
)

// The race ends when both kinds of racer have had their grants.
const (
	racerVariable = "QWRAP_RACER"
	userGrants    = 9000
	hookGrants    = 1000
)

// Three root processes run the hooks' flow, four users run qwrap's, and a fifth starts the
// binary itself. Each grant locks a file for each of its GPUs, which a second owner could not.
func TestQwrapAndHooksNeverShareAGPU(t *testing.T) {
	if number, err := strconv.Atoi(os.Getenv(racerVariable)); err == nil {
		race(t, number)
		return
	}
	t.Parallel()
	cluster.NeedRoot(t)
	w := newWorkstation(t, 4, "")
	self, err := os.Executable()
	w.Check(err)
	w.expect(fmt.Sprintf("install -m 755 %s %s && umask 0 && touch users hooks", self, w.Bin("racer")), 0)
	var racers []*started
	for number, uid := range []uint32{0, 0, 0, 61101, 61102, 61103, 61104} {
		racers = append(racers, w.startAs(uid, fmt.Sprintf("umask 0; %s=%d exec racer -test.run '^%s$'", racerVariable, number, t.Name())))
	}
	binary := w.startAs(61105, "until [ -e over ]; do qwrap -q $work 0 || exit; sleep 0.2; done")
	ended := make(chan *started, len(racers))
	for _, racer := range racers {
		go func() { <-racer.ended; ended <- racer }()
	}
	for range racers { // they have a deadline of their own
		if out, code := w.finish(<-ended); code != 0 {
			t.Fatalf("after %d grants to users: %s", len(w.Read("out/users")), out)
		}
	}
	w.Signal("over")
	out, code := w.finish(binary)
	equal(t, "status of the binary's loop "+out, code, 0)
	equal(t, "double use", w.Doubles(), "")
	users, hooks := len(w.Read("out/users")), len(w.Read("out/hooks"))
	if users < userGrants || hooks < hookGrants || len(w.Finished()) == 0 {
		t.Error("too few grants")
	}
	t.Logf("%d grants to users, %d to hooks, %d to the binary", users, hooks, len(w.Finished()))
}

// race runs in the directory of the lock files, as a program of the installed tree.
func race(t *testing.T, number int) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	n, err := node.Open()
	check(err)
	self, err := proc.Stat(os.Getpid())
	check(err)
	random := rand.New(rand.NewPCG(uint64(number), 0))
	use := func(tally string, ids []string) {
		for _, id := range ids {
			lock, err := os.OpenFile("lock."+id, os.O_CREATE|os.O_WRONLY, 0o666)
			check(err)
			defer lock.Close()
			if syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) != nil {
				t.Fatalf("%s was given out twice", id)
			}
		}
		time.Sleep(time.Millisecond)
		file, err := os.OpenFile(tally, os.O_WRONLY|os.O_APPEND, 0)
		check(err)
		_, err = file.WriteString(".")
		check(errors.Join(err, file.Close()))
	}
	reached := func(tally string, goal int64) bool {
		info, err := os.Stat(tally)
		check(err)
		return info.Size() >= goal
	}

	for round, deadline := 0, time.Now().Add(15*time.Minute); !reached("users", userGrants) || !reached("hooks", hookGrants); round++ {
		if time.Now().After(deadline) {
			t.Fatal("the race makes no headway")
		}
		request := place.Request{Count: 1 + random.IntN(5)/4}
		if os.Getuid() != 0 {
			busy := []wrap.Busy{wrap.Wait, wrap.Fail}[random.IntN(2)]
			grant, err := wrap.Wrapper{Node: n, Log: &wrap.Log{Out: io.Discard}, Options: wrap.Options{Request: request, Busy: busy, Quiet: true}}.Claim(t.Context())
			if err == nil {
				use("users", gpu.IDs(grant.Devices))
				claim.CloseAll(grant.Gates)
			} else if busy == wrap.Wait {
				t.Fatal(err)
			}
			continue
		}
		h, job := hook.Hook{Node: n}, fmt.Sprintf("%d.%d", number, round)
		l, err := h.Acquire(t.Context(), hook.Job{Owner: ledger.Owner{Job: job, Run: "1", UID: 61100, Witness: ledger.Witness{Process: self.ID}}, Request: request})
		if _, refused := errors.AsType[*place.Refusal](err); !refused {
			check(err)
			var ids []string
			for _, held := range l.GPUs {
				ids = append(ids, held.ID)
			}
			use("hooks", ids)
			// Revoke frees at once, without the search of /proc for survivors that the race has no use for.
			_, err = h.Revoke(t.Context(), job, true)
			check(err)
		}
		time.Sleep(time.Duration(random.IntN(60)) * time.Millisecond)
	}
}
