package doctor

import (
	"bytes"
	"context"
	"path/filepath"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// toolkit is what the caller's environment finds of the CUDA toolkit.
type toolkit struct {
	root      string // empty if none is installed
	onPath    bool
	libraries string // the directory of its libcudart, if it has one of its own
	loadable  bool
	stubs     string // an entry of LD_LIBRARY_PATH that hides the driver's library
}

func findToolkit(ctx context.Context, environ []string) (t toolkit) {
	get := func(name string) string { value, _ := proc.Lookup(environ, name); return value }
	path, libraryPath := filepath.SplitList(get("PATH")), filepath.SplitList(get("LD_LIBRARY_PATH"))
	if i := slices.IndexFunc(libraryPath, func(dir string) bool { return filepath.Base(dir) == "stubs" }); i >= 0 {
		t.stubs = libraryPath[i]
	}
	versions, _ := filepath.Glob("/usr/local/cuda-*/bin")
	nvcc, err := run.Find("nvcc",
		slices.Concat(path, []string{filepath.Join(get("CUDA_HOME"), "bin"), "/usr/local/cuda/bin", "/opt/cuda/bin"}, versions)...)
	if err != nil {
		return t
	}
	t.root = filepath.Dir(filepath.Dir(nvcc))
	t.onPath = slices.ContainsFunc(path, func(dir string) bool { return filepath.Clean(dir) == filepath.Dir(nvcc) })
	hasRuntime := func(dir string) bool {
		found, _ := filepath.Glob(filepath.Join(dir, "libcudart.so*"))
		return len(found) > 0
	}
	for _, dir := range []string{"lib", "lib64"} {
		if hasRuntime(filepath.Join(t.root, dir)) {
			t.libraries = filepath.Join(t.root, dir)
		}
	}
	t.loadable = slices.ContainsFunc(libraryPath, hasRuntime)
	if !t.loadable {
		if ldconfig, err := run.Find("ldconfig"); err == nil {
			cache, _ := run.Command{Path: ldconfig, Args: []string{"-p"}, Timeout: 5 * time.Second}.Output(ctx)
			t.loadable = bytes.Contains(cache, []byte("libcudart.so"))
		}
	}
	return t
}

func checkToolkit(f *Findings, t toolkit) {
	before := len(*f)
	if t.stubs != "" {
		f.Fault("toolkit", "LD_LIBRARY_PATH has "+t.stubs+", whose empty libraries hide the driver's", "take it out of LD_LIBRARY_PATH")
	}
	if t.root == "" {
		f.OK("toolkit", "no CUDA toolkit is found, and programs that bring their own need none")
		return
	}
	if !t.onPath {
		f.Warn("toolkit", "nvcc is in "+t.root+"/bin, which is not on PATH", "export PATH="+t.root+"/bin:$PATH")
	}
	if t.libraries != "" && !t.loadable {
		f.Warn("toolkit", "programs will not find libcudart in "+t.libraries,
			"echo "+t.libraries+" >/etc/ld.so.conf.d/cuda.conf && ldconfig, or add it to LD_LIBRARY_PATH")
	}
	if len(*f) == before {
		f.OK("toolkit", t.root+" is on PATH, and its libraries are found")
	}
}
