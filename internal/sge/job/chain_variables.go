package job

import (
	"bytes"
	"cmp"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// forAnotherUser is the environment of a site's hook that does not run as the job's owner. Of two
// entries for one name the last counts. The job's variables cannot choose the programs that such a
// hook runs, nor what those load: even an ordinary job's PATH begins with a directory of its owner's.
func forAnotherUser(job, execd []string) []string {
	environ := slices.DeleteFunc(slices.Clone(job), loadsCode)
	for _, variable := range execd {
		name, _, _ := strings.Cut(variable, "=")
		// A hook learns of the job's owner from these, so the execd's own must not replace them.
		if !slices.Contains([]string{"HOME", "USER", "LOGNAME"}, name) {
			environ = append(environ, variable)
		}
	}
	execdPath, _ := proc.Lookup(execd, "PATH")
	return append(environ, "PATH="+strings.TrimPrefix(execdPath+":"+run.SystemPath, ":"),
		"PYTHONNOUSERSITE=1", "ZDOTDIR=/") // Python and zsh would run files from the owner's HOME
}

// loadsCode picks out the variables that make a loader, a shell, an interpreter or a common tool
// run or load something of the submitter's choice.
func loadsCode(variable string) bool {
	name, value, _ := strings.Cut(variable, "=")
	if strings.HasPrefix(value, "() {") { // a function, for a bash from before 2014
		return true
	}
	const patterns = `
		LD_* MALLOC_* GLIBC_* GCONV_PATH GETCONF_DIR HOSTALIASES LOCALDOMAIN LOCPATH NIS_PATH NLSPATH RESOLV_HOST_CONF RES_OPTIONS TZDIR
		PATH BASH* __BASH* ENV SHELL SHELLOPTS PS4 IFS CDPATH FPATH GLOBIGNORE ZDOTDIR TMP TMPDIR TEMP TERMINFO* TERMCAP XDG_*
		PYTHON* PERL* RUBY* GEM_* BUNDLE_* NODE_* LUA_* TCL* PHPRC PHP_* R_* JULIA_* AWKPATH AWKLIBPATH GODEBUG GOTRACEBACK GOMEMLIMIT
		JAVA_* _JAVA_* JDK_* CLASSPATH CONDA* MODULE* LMOD* APPTAINER* SINGULARITY* DOCKER_* CONTAINERS_* SYSTEMD_* MODPROBE_*
		OPENSSL_* SSL_* SSLKEYLOGFILE GNUTLS_* KRB* GSS_* SASL_* LDAP* SSH_* GIT_* CURL_* WGETRC RSYNC_* TAR_OPTIONS GZIP LESS* MAILRC
		*PAGER EDITOR VISUAL GIO_* HWLOC_* OMPI_* CUDA_INJECTION* NVTX_INJECTION* __NVML_* SGE_DEBUG_* SGE_JSV_*`
	return slices.ContainsFunc(strings.Fields(patterns), func(pattern string) bool {
		matches, _ := path.Match(pattern, name)
		return matches
	})
}

// trustedVariables are those that a site's hook commonly acts on, from sources that a submitter cannot forge.
func (j *jobHook) trustedVariables() []string {
	// Never empty, since a script may well remove $TMPDIR/*. A newline in an argument can add a second line.
	tmpdir := "/nonexistent"
	config, _ := files.Read(filepath.Join(j.spool.Dir, "config"), client.SpoolLimit)
	if bytes.Count(config, []byte("\ntmpdir=")) == 1 {
		tmpdir = cmp.Or(proc.Getenv(strings.Split(string(config), "\n"), "tmpdir"), tmpdir)
	}
	program, _ := os.Readlink("/proc/" + strconv.Itoa(j.shepherd.PID) + "/exe")
	return []string{
		"TMPDIR=" + tmpdir, "TMP=" + tmpdir, "SGE_BINARY_PATH=" + filepath.Dir(program),
		"JOB_ID=" + strconv.FormatInt(j.spool.Job, 10), "SGE_JOB_SPOOL_DIR=" + j.spool.Dir,
	}
}
