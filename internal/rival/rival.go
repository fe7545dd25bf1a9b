// Package rival recognises a site's own means of handing out GPUs: its scripts, and its names for them.
package rival

import (
	"bytes"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/sys/files"
)

// Source is a file of a command, without its comments.
type Source struct{ Path, Code string }

// ReadSources reads a command's program, and the scripts that its arguments or any of them name.
// It returns nothing if the program cannot be read.
func ReadSources(command string) (sources []Source) {
	const mostFiles, sizeLimit = 50, 16 << 20
	pathPattern := regexp.MustCompile(`/[\w.+/-]+`)
	paths := pathPattern.FindAllString(command, -1)
	for i := 0; i < len(paths) && len(sources) < mostFiles; i++ {
		var data []byte
		if isCode(paths[i]) || i == 0 {
			data, _ = files.Read(paths[i], sizeLimit)
		}
		if data == nil && i == 0 {
			return nil
		}
		if bytes.IndexByte(data, 0) >= 0 {
			if i == 0 { // of a compiled program, keep the strings
				texts := regexp.MustCompile(`[ -~]{8,}`).FindAll(data, -1)
				sources = append(sources, Source{paths[i], string(bytes.Join(texts, []byte("\n")))})
			}
			continue
		}
		if data == nil {
			continue
		}
		code := WithoutComments(string(data))
		sources = append(sources, Source{paths[i], code})
		for _, named := range pathPattern.FindAllString(code, -1) {
			for _, path := range []string{named, filepath.Join(filepath.Dir(paths[i]), named)} { // the second for $dir/name
				if !slices.Contains(paths, path) {
					paths = append(paths, path)
				}
			}
		}
	}
	return sources
}

// WithoutComments is for shell, Perl and Python code.
func WithoutComments(code string) string {
	return regexp.MustCompile(`(?m)(^|\s)#.*`).ReplaceAllString(code, "")
}

// isCode tells a script from the logs, locks and devices that scripts also name.
func isCode(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Size() < 1<<20 &&
		(info.Mode()&0o111 != 0 || slices.Contains([]string{".sh", ".bash", ".csh", ".py", ".pl"}, filepath.Ext(path)))
}

// ChoosesGPUs reports whether code takes the locks of sge-gpuprolog and its kin, hands out
// device files, or sets a variable that selects GPUs. To hide all, or to pass one on, is no choice.
func ChoosesGPUs(code string) bool {
	if regexp.MustCompile(`lock-gpu|lock_device|\b(chown|chgrp|setfacl)\b.*/dev/nvidia[\d$"{]`).MatchString(code) {
		return true
	}
	const variable = `((?:CUDA|NVIDIA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|SGE_GPU)`
	// The last form is for csh, setenv(3) and dictionaries.
	assignment := regexp.MustCompile(`(?:(?:^|[^\w${^/]|ENV\{)` + variable + `["'\]}]*\s*=|` +
		`(?:setenv|putenv)[\s("']+` + variable + `["',\s])([^;>\n]*)`)
	for _, match := range assignment.FindAllStringSubmatch(code, -1) {
		name, value := match[1]+match[2], strings.Trim(match[3], "\"' \t\r)")
		hides := slices.Contains([]string{"", "-1", "none", "void", "NoDevFiles"}, value)
		if !hides && !strings.HasPrefix(value, "=") && !strings.Contains(value, name) {
			return true
		}
	}
	return false
}

// IsGPUName reports whether a site's name for a resource or a queue suggests GPUs, and not their memory or a licence.
func IsGPUName(name string) bool {
	name = strings.ToLower(name)
	has := func(parts ...string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(name, part) })
	}
	return has("gpu", "cuda", "nvidia", "tesla", "titan", "gtx", "rtx", "accel", "coproc",
		"k20", "k40", "k80", "p100", "v100", "a100", "h100") && !has("mem", "ram", "lic")
}
