package proc

import (
	"context"
	"fmt"
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/sys/run"
)

// Account is an entry of the password database.
type Account struct {
	Name     string
	UID, GID int
}

// FindAccount looks up a user name or a uid. Without cgo, os/user reads /etc/passwd only,
// so getent answers for LDAP and NIS accounts.
func FindAccount(key string) (Account, error) {
	u, err := user.Lookup(key)
	if err != nil {
		u, err = user.LookupId(key)
	}
	if err != nil {
		fields := strings.Split(system("getent", "passwd", "--", key), ":")
		if len(fields) < 4 {
			return Account{}, fmt.Errorf("there is no user %q on this host", key)
		}
		u = &user.User{Username: fields[0], Uid: fields[2], Gid: fields[3]}
	}
	account := Account{Name: u.Username}
	if _, err := fmt.Sscan(u.Uid+" "+u.Gid, &account.UID, &account.GID); err != nil {
		return Account{}, fmt.Errorf("the ids of user %q: %w", key, err)
	}
	return account, nil
}

// Credential is what starts a program as the account, with its groups. It is nil for the caller's own.
func (a Account) Credential() *syscall.Credential {
	if a.UID == os.Geteuid() {
		return nil
	}
	credential := &syscall.Credential{Uid: uint32(a.UID), Gid: uint32(a.GID)}
	for _, gid := range a.Identity().Groups {
		credential.Groups = append(credential.Groups, uint32(gid))
	}
	return credential
}

// Append adds to a file with the account's rights, for one whose place its owner chose. It gives up on a pipe that is full.
func (a Account) Append(path string, data []byte) {
	dd, err := run.Find("dd")
	if err != nil || len(data) == 0 || path == "" {
		return
	}
	_, _ = run.Command{
		Path: dd, Args: []string{"of=" + path, "oflag=append,nonblock,noctty", "conv=notrunc,nocreat"}, Env: []string{}, Dir: "/",
		Stdin: data, Timeout: 2 * time.Second, As: a.Credential(),
	}.Output(context.Background())
}

// UserName names a uid, by its number if need be.
func UserName(uid int) string {
	if account, err := FindAccount(strconv.Itoa(uid)); err == nil {
		return account.Name
	}
	return strconv.Itoa(uid)
}

func system(name string, args ...string) string {
	path, err := run.Find(name)
	if err != nil {
		return ""
	}
	out, _ := run.Command{Path: path, Args: args, Env: []string{}, Dir: "/", Timeout: 5 * time.Second}.Output(context.Background())
	return string(out)
}

// FindGroup looks up a group's name or gid.
func FindGroup(key string) (name string, gid int, err error) {
	fields := strings.Split(system("getent", "group", "--", key), ":")
	if len(fields) < 3 {
		fields = []string{key, "", key}
	}
	gid, err = strconv.Atoi(fields[2])
	if err != nil {
		return "", 0, fmt.Errorf("there is no group %q on this host", key)
	}
	return fields[0], gid, nil
}

// Identity is a user with all their groups.
type Identity struct {
	UID    int
	Groups []int
}

// Self is the caller's identity.
func Self() Identity {
	groups, _ := os.Getgroups()
	return Identity{os.Geteuid(), append(groups, os.Getegid())}
}

// Identity looks up the account's groups.
func (a Account) Identity() Identity {
	id := Identity{a.UID, []int{a.GID}}
	for _, field := range strings.Fields(system("id", "-G", "--", a.Name)) {
		if gid, err := strconv.Atoi(field); err == nil && gid != a.GID {
			id.Groups = append(id.Groups, gid)
		}
	}
	return id
}

// InGroup reports whether the user is in the group with this name or gid.
func (id Identity) InGroup(key string) bool {
	_, gid, err := FindGroup(key)
	return err == nil && slices.Contains(id.Groups, gid)
}
