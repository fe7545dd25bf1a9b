package claim

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A gate's holder answers each byte that it is sent. Earlier releases close the connection instead.
const (
	askNumber  = '?'
	askDetails = 'd'
)

// Answers is what a gate's holder says. It is silent where one is nil.
type Answers struct {
	// Number is a waiter's depth in the line, or the process that holds a keeper's claim. It may return false for silence.
	Number  func() (int, bool)
	Details func() Details
}

// Server accepts the connections to a gate. Without one, even closed connections would fill the gate's backlog.
type Server struct {
	mu    sync.Mutex
	conns map[*os.File]bool
}

// Serve serves a gate until it is closed, and then closes its connections.
func Serve(gate *os.File, answers Answers) *Server {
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
				go s.talk(conn, answers)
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

func (s *Server) talk(conn *os.File, answers Answers) {
	for question := make([]byte, 1); ; {
		if _, err := conn.Read(question); err != nil {
			break
		}
		if question[0] == askDetails {
			if answers.Details != nil {
				data, _ := json.Marshal(answers.Details())
				send(conn, data)
			}
			break
		}
		if answers.Number == nil {
			continue
		}
		if n, given := answers.Number(); given {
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
	send(l.conn, []byte{askNumber})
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
