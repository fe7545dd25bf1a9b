// Package claim is how qwrap holds GPUs and stands in line, without root.
package claim

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/sys/proc"
)

// ErrTaken is returned for a gate that another process holds.
var ErrTaken = errors.New("its gate is held")

// Gates are claims that need no rights and no cleaning up. Each is a listening socket in
// Linux's abstract namespace, which the kernel frees when its last descriptor is closed.
type Gates struct{ prefix string }

// Peer is the process that opened a gate, as the kernel names it.
type Peer struct{ PID, UID int }

// ForHost returns the gates that go with a state directory. Installations with different
// state directories do not see each other's.
func ForHost(stateDir string) Gates { return Gates{}.Within(stateDir) }

// Within returns gates that are apart from all others, for sharing out one allocation.
func (g Gates) Within(allocation string) Gates {
	scope := fnv.New64a()
	scope.Write([]byte(g.prefix + allocation))
	return Gates{prefix: fmt.Sprintf("@gpulease/%016x/", scope.Sum64())}
}

func (g Gates) socket(name string, use func(fd int, address unix.Sockaddr) error) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("gate %s: %w", name, err)
	}
	if err := use(fd, &unix.SockaddrUnix{Name: g.prefix + name}); err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("gate %s: %w", name, err)
	}
	return os.NewFile(uintptr(fd), g.prefix+name), nil
}

// Bind takes a gate, which is held until every copy of the file is closed.
func (g Gates) Bind(name string) (*os.File, error) {
	return g.socket(name, func(fd int, address unix.Sockaddr) error {
		err := unix.Bind(fd, address)
		if errors.Is(err, unix.EADDRINUSE) {
			return ErrTaken
		}
		if err != nil {
			return err
		}
		return unix.Listen(fd, unix.SOMAXCONN)
	})
}

// CloseAll lets go of gates.
func CloseAll(gates []*os.File) {
	for _, gate := range gates {
		_ = gate.Close()
	}
}

// Connect reaches a gate's holder. A read on the file returns when the gate is freed.
func (g Gates) Connect(name string) (*os.File, Peer, error) {
	var holder Peer
	conn, err := g.socket(name, func(fd int, address unix.Sockaddr) error {
		if err := unix.Connect(fd, address); err != nil {
			return err
		}
		cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err == nil {
			holder = Peer{PID: int(cred.Pid), UID: int(cred.Uid)}
		}
		return err
	})
	return conn, holder, err
}

// Peer names the process that opened a gate.
func (g Gates) Peer(name string) (Peer, error) {
	conn, peer, err := g.Connect(name)
	if err == nil {
		_ = conn.Close()
	}
	return peer, err
}

// Ended reports whether the process is known to be gone. Its gate may live on in other processes.
func (p Peer) Ended() bool {
	process, err := proc.Stat(p.PID)
	return p.PID > 0 && (process.Zombie || err != nil && !proc.ID{PID: p.PID}.Alive())
}

// List is the gates that are held: each name, with its socket's inode.
type List map[string]string

// Has reports whether a gate is held.
func (l List) Has(name string) bool { return l[name] != "" }

// List returns the gates that are held now.
func (g Gates) List() (List, error) {
	table, err := os.Open("/proc/net/unix")
	if err != nil {
		return nil, err
	}
	defer table.Close()
	return g.parseTable(table)
}

// parseTable skips connected sockets: an accepted one bears the gate's name, and may outlive it.
func (g Gates) parseTable(table io.Reader) (List, error) {
	const stream, unconnected = "0001", "01"
	list, prefix := List{}, []byte(" "+g.prefix)
	lines := bufio.NewScanner(table)
	for lines.Scan() {
		if head, name, found := bytes.Cut(lines.Bytes(), prefix); found {
			if fields := strings.Fields(string(head)); len(fields) == 7 && fields[4] == stream && fields[5] == unconnected {
				list[string(name)] = fields[6]
			}
		}
	}
	return list, lines.Err()
}

// ListAfterKeepers is List, once the keepers of commands that have just ended have let go.
// A GPU is then free for whatever a script starts next.
//
// The kernel hands out its table a page at a time, so one list may show a command's gates and miss the keeper that
// let go meanwhile. A keeper closes its own gate last, so a second list is right either way.
func (g Gates) ListAfterKeepers() (List, error) {
	list, err := g.List()
	if err != nil || len(list.Holds()) == 0 && len(list.Claims()) == 0 {
		return list, err
	}
	deadline := time.Now().Add(time.Second)
	for name := range list {
		rest, isKeeper := strings.CutPrefix(name, "keeper/")
		pid, _, _ := strings.Cut(rest, "/")
		if number, _ := strconv.Atoi(pid); !isKeeper || !(Peer{PID: number}).Ended() {
			continue
		}
		if conn, peer, err := g.Connect(name); err == nil {
			if peer.Ended() && conn.SetReadDeadline(deadline) == nil {
				_, _ = conn.Read(make([]byte, 1))
			}
			_ = conn.Close()
		}
	}
	return g.List()
}
