package claim

import (
	"encoding/binary"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A gate's holder answers each byte that it is sent with a number: a waiter with its depth in the line,
// and a keeper with the process that holds the claim. Earlier releases close the connection instead.

// Server accepts the connections to a gate. Without one, even closed connections would fill the gate's backlog.
type Server struct {
	mu    sync.Mutex
	conns map[*os.File]bool
}

// Serve serves a gate until it is closed, and then closes its connections. answer may be nil, or return false, for silence.
func Serve(gate *os.File, answer func() (int, bool)) *Server {
	s := &Server{conns: map[*os.File]bool{}}
	raw, err := gate.SyscallConn()
	if err != nil {
		return s
	}
	go func() {
		defer s.HangUp()
		for {
			var fd int
			closed := raw.Read(func(listener uintptr) bool {
				fd, _, err = unix.Accept4(int(listener), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
				return !errors.Is(err, unix.EAGAIN)
			})
			switch {
			case closed != nil:
				return
			case err != nil:
				time.Sleep(50 * time.Millisecond) // out of descriptors
			default:
				conn := os.NewFile(uintptr(fd), gate.Name())
				s.locked(func() { s.conns[conn] = true })
				go s.talk(conn, answer)
			}
		}
	}()
	return s
}

func (s *Server) locked(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	do()
}

func (s *Server) talk(conn *os.File, answer func() (int, bool)) {
	for question := make([]byte, 1); ; {
		if _, err := conn.Read(question); err != nil {
			break
		}
		if answer == nil {
			continue
		}
		if n, given := answer(); given {
			send(conn, binary.BigEndian.AppendUint32(nil, uint32(n)))
		}
	}
	_ = conn.Close()
	s.locked(func() { delete(s.conns, conn) })
}

// Tell sends every peer a number that it has not asked for.
func (s *Server) Tell(n int) {
	s.locked(func() {
		for conn := range s.conns {
			send(conn, binary.BigEndian.AppendUint32(nil, uint32(n)))
		}
	})
}

// HangUp closes the connections, which wakes their peers.
func (s *Server) HangUp() {
	s.locked(func() {
		for conn := range s.conns {
			_ = conn.Close()
		}
	})
}

// send drops what a peer has no room for, so that no peer can block it.
func send(conn *os.File, data []byte) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _ = unix.SendmsgN(int(fd), data, nil, nil, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT) })
	}
}

// Link is a connection to a gate.
type Link struct {
	Peer
	Asked  time.Time
	conn   *os.File
	answer atomic.Int64
	ended  atomic.Bool
}

// Link connects to a gate. events gets a value after each answer, and when the gate is freed or its holder hangs up.
func (g Gates) Link(name string, events chan<- struct{}) (*Link, error) {
	conn, peer, err := g.Connect(name)
	if err != nil {
		return nil, err
	}
	l := &Link{Peer: peer, conn: conn}
	l.answer.Store(-1)
	go func() {
		for number := make([]byte, 4); !l.Closed(); {
			_, err := io.ReadFull(conn, number)
			switch {
			case errors.Is(err, os.ErrClosed):
				return
			case err != nil:
				l.ended.Store(true)
			default:
				l.answer.Store(int64(binary.BigEndian.Uint32(number)))
			}
			select {
			case events <- struct{}{}:
			default:
			}
		}
	}()
	return l, nil
}

// Ask forgets the last answer, and asks for a new one.
func (l *Link) Ask() {
	l.Asked = time.Now()
	l.answer.Store(-1)
	send(l.conn, []byte{'?'})
}

// Answer is the latest number since Ask.
func (l *Link) Answer() (n int, given bool) {
	n = int(l.answer.Load())
	return n, n >= 0
}

// Closed reports whether the other end has gone.
func (l *Link) Closed() bool { return l.ended.Load() }

// Close ends the connection.
func (l *Link) Close() { _ = l.conn.Close() }
