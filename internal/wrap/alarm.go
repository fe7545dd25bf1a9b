package wrap

import (
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/claim"
)

// alarm wakes a waiter when a gate is freed or the ledger changes.
type alarm struct {
	rings  chan struct{}
	gates  claim.Gates
	ledger *os.File // watches its directory, or is nil
	conns  map[string]*watched
}

// watched is a connection to a gate. It has no file if the gate could not be reached.
type watched struct {
	file  *os.File
	ended chan struct{}
}

func newAlarm(gates claim.Gates) *alarm {
	return &alarm{rings: make(chan struct{}, 1), gates: gates, conns: map[string]*watched{}}
}

// watchLedger is called only once a lease is in the way: the kernel takes milliseconds
// to end a watch, and the command would start that much later.
func (a *alarm) watchLedger(stateDir string) {
	if a.ledger != nil {
		return
	}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return
	}
	a.ledger = os.NewFile(uintptr(fd), stateDir)
	_, _ = unix.InotifyAddWatch(fd, stateDir, unix.IN_MOVED_TO)
	a.ring() // it may have changed just now
	go func() {
		for events := make([]byte, 4096); ; a.ring() {
			if _, err := a.ledger.Read(events); err != nil {
				return
			}
		}
	}()
}

func (a *alarm) ring() {
	select {
	case a.rings <- struct{}{}:
	default:
	}
}

// watch listens to these gates and no others. Connections are kept from round to round,
// since those to a gate that nobody attends would pile up in its backlog.
func (a *alarm) watch(names map[string]bool) {
	for name, conn := range a.conns {
		select {
		case <-conn.ended:
		default:
			if names[name] {
				continue
			}
		}
		if conn.file != nil {
			_ = conn.file.Close()
		}
		delete(a.conns, name)
	}
	for name := range names {
		old := a.conns[name]
		if old != nil && old.file != nil {
			continue
		}
		conn := &watched{ended: make(chan struct{})}
		a.conns[name] = conn
		var err error
		if conn.file, _, err = a.gates.Connect(name); err != nil {
			if old == nil {
				a.ring() // most likely it was freed just now
			}
			continue
		}
		go func() {
			_, err := conn.file.Read(make([]byte, 1))
			close(conn.ended)
			if !errors.Is(err, os.ErrClosed) {
				a.ring()
			}
		}()
	}
}

func (a *alarm) close() {
	a.watch(nil)
	if a.ledger != nil {
		go a.ledger.Close()
	}
}

// attend accepts the connections to a gate until the gate is closed, and keeps each for
// as long as its peer does. Unattended, even closed connections would fill the backlog.
func attend(gate *os.File) {
	raw, err := gate.SyscallConn()
	if err != nil {
		return
	}
	var mu sync.Mutex
	open := map[*os.File]bool{}
	for {
		var fd int
		closed := raw.Read(func(listener uintptr) bool {
			fd, _, err = unix.Accept4(int(listener), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			return !errors.Is(err, unix.EAGAIN)
		})
		if closed != nil {
			break
		}
		if err != nil {
			time.Sleep(firstPause) // out of descriptors
			continue
		}
		conn := os.NewFile(uintptr(fd), gate.Name())
		mu.Lock()
		open[conn] = true
		mu.Unlock()
		go func() {
			_, _ = io.ReadFull(conn, make([]byte, 1))
			_ = conn.Close()
			mu.Lock()
			defer mu.Unlock()
			delete(open, conn)
		}()
	}
	// A peer that woke before the gate is free would only connect again, so this is no race.
	mu.Lock()
	defer mu.Unlock()
	for conn := range open {
		_ = conn.Close()
	}
}
