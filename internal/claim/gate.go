// Package claim is how qwrap holds GPUs and stands in line, without root.
package claim

import (
	"bufio"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrTaken is returned for a gate that another process holds.
var ErrTaken = errors.New("its gate is held")

// Gates are claims that need no rights and no cleaning up. Each is a listening socket in
// Linux's abstract namespace, which the kernel frees when its last descriptor is closed.
// A GPU's gate is named by its identity.
type Gates struct{ prefix string }

// Peer is the process that opened a gate, as the kernel names it.
type Peer struct{ PID, UID int }

// ForHost returns the gates that go with a state directory. Installations with different
// state directories do not see each other's.
func ForHost(stateDir string) Gates {
	scope := fnv.New64a()
	scope.Write([]byte(stateDir))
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

// BindAll takes all the gates or none. Beside an error it names the gate that failed.
func (g Gates) BindAll(names []string) (held []*os.File, failed string, err error) {
	for _, name := range names {
		gate, err := g.Bind(name)
		if err != nil {
			CloseAll(held)
			return nil, name, err
		}
		held = append(held, gate)
	}
	return held, "", nil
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

// List returns the names of the gates that are held, as a set.
func (g Gates) List() (map[string]bool, error) {
	table, err := os.Open("/proc/net/unix")
	if err != nil {
		return nil, err
	}
	defer table.Close()
	return g.parseTable(table)
}

// parseTable skips connected sockets: an accepted one bears the gate's name, and may outlive it.
func (g Gates) parseTable(table io.Reader) (map[string]bool, error) {
	const stream, unconnected = "0001", "01"
	names := map[string]bool{}
	lines := bufio.NewScanner(table)
	for lines.Scan() {
		if head, name, found := strings.Cut(lines.Text(), " "+g.prefix); found {
			if fields := strings.Fields(head); len(fields) == 7 && fields[4] == stream && fields[5] == unconnected {
				names[name] = true
			}
		}
	}
	return names, lines.Err()
}
