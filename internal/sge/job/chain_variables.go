package job

import (
	"path"
	"slices"
	"strings"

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
