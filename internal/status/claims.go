package status

import (
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/proc"
	"github.com/gpulease/gpulease/internal/text"
)

// Describe reports a view of this host, with qwrap's holders and waiters.
func Describe(n *node.Node, view node.View) Report {
	return New(n.Store.Host, view, func(id string) Holder {
		conn, holder, err := n.Store.Gates().Connect(id)
		if err != nil {
			return Holder{}
		}
		defer conn.Close()
		return Holder{User: proc.UserName(holder.UID), PID: holder.PID, JobName: text.Cut(text.Command(proc.Arguments(holder.PID)...), 200)}
	})
}
