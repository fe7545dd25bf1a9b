package mom

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// KeptSuffix marks the site's own prologue or epilogue, whose place ours has taken.
const KeptSuffix = ".site"

// SisterSuffix marks the scripts that TORQUE runs on a job's other hosts.
const SisterSuffix = ".parallel"

// CheckScript applies the MoM's own rules for a prologue or an epilogue.
func CheckScript(path string) error {
	info, err := os.Stat(path)
	if err == nil && (files.Owner(info) != os.Geteuid() || !info.Mode().IsRegular() || info.Mode()&0o522 != 0o500) {
		return fmt.Errorf("%s is not safe to run; run: chown root %[1]s && chmod 755 %[1]s", path)
	}
	return err
}

// RunSite runs one of the site's scripts, if it is there.
func RunSite(ctx context.Context, path string, args []string, stdout, stderr io.Writer) error {
	err := CheckScript(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		deadline, _ := ctx.Deadline()
		_, err = run.Command{Path: path, Args: args, Timeout: time.Until(deadline), Stdout: stdout, Stderr: stderr}.Output(ctx)
	}
	return err
}

// ScriptAlarm is how long the MoM lets a prologue or an epilogue run.
func ScriptAlarm(c client.Conf) time.Duration {
	unset := client.DefaultAlarm
	if c.Dialect == client.TORQUE {
		unset = client.TorqueAlarm
	}
	return cmp.Or(ParseAlarm(client.ReadText(c.MoMHome.Priv("config"))), unset)
}

// ParseAlarm is 0 for a configuration that sets none.
func ParseAlarm(momConfig string) (alarm time.Duration) {
	for line := range strings.Lines(momConfig) {
		if words := strings.Fields(line); len(words) >= 2 && words[0] == client.AlarmKeyword {
			alarm = time.Duration(min(max(client.Number(words[1]), 0), 1<<30)) * time.Second
		}
	}
	return alarm
}

// IsOurs reports whether a script is a link to the prolog or epilog of any installed tree.
func IsOurs(path string) bool {
	target, _ := os.Readlink(path)
	return strings.HasSuffix(filepath.Dir(target), install.Tree{Prefix: "/"}.Libexec(""))
}
