package integration

import (
	"cmp"
	"debug/elf"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/integration/cluster"
)

// installRecipes gives an installation the cards GPU-a to GPU-d, the directories recipes and stand-ins,
// and the directory image, whose /bin/cuda prints the cards that CUDA would see.
func installRecipes(in *cluster.Installation, settings string) {
	var cards []string
	for i, letter := range "abcd" {
		cards = append(cards, fmt.Sprintf(`{"uuid": "GPU-%c", "bus_id": "0000:0%d:00.0", "processes": []}`, letter, i+1))
	}
	simulation := in.Write("cards.json", `{"gpus": [`+strings.Join(cards, ",")+`]}`)
	in.Configure(fmt.Sprintf("[probe]\nsource = \"simulate\"\nsimulate = %q\n%s", simulation, settings))
	_, err := cluster.Exec("sh", "-ec", `cp -r "$1" "$0/recipes"; cp -r testdata/containers "$0/stand-ins"; cd "$0"
		mkdir -p image/bin; cp stand-ins/cuda image/bin; chmod -R a+rX recipes stand-ins image`, in.Dir, example("containers"))
	in.Check(err)
}

// containerHost is a workstation with the recipes, and one runtime or all the stand-ins.
type containerHost struct {
	workstation
	runtimeDir string
	uid        int
}

func withStandIns(t *testing.T, settings string) containerHost {
	w := newWorkstation(t, 0, "")
	installRecipes(w.Installation, settings)
	return containerHost{workstation: w, runtimeDir: w.Path("stand-ins"), uid: os.Geteuid()}
}

// withRealRuntime skips the test unless the runtime is on the PATH and can start a container here.
// Only NVIDIA's part is then a stand-in: nvidia-container-cli, or the CDI file.
func withRealRuntime(t *testing.T, name, startContainer string) containerHost {
	runtime, err := exec.LookPath(name)
	if err != nil {
		t.Skip(name, "is not installed")
	}
	busybox, _ := exec.LookPath("busybox")
	program, err := elf.Open(busybox)
	if err != nil || program.Section(".interp") != nil {
		t.Skip("the image needs a static busybox")
	}
	defer program.Close()

	h := withStandIns(t, "")
	h.runtimeDir = h.Path("real")
	h.Write("real/nvidia-container-cli", h.Read("stand-ins/nvidia-container-cli"))
	if name == "podman" {
		h.Write("real/podman", fmt.Sprintf("#!/bin/sh\nexec %s %s \"$@\"\n", h.Path("stand-ins/private-podman"), runtime))
		h.Check(os.Mkdir(h.Path("image/cards"), 0o755))
	} else {
		const nobody = 65534
		h.runtimeDir, h.uid = h.runtimeDir+":"+filepath.Dir(runtime), cmp.Or(h.uid, nobody)
	}
	_, err = cluster.Exec("sh", "-ec", `cd "$0"; mkdir -p dev etc proc run sys tmp usr/bin var/tmp; touch etc/passwd etc/group etc/fstab etc/environment
		cp "$1" bin/busybox; for name in sh tr true; do ln -s busybox bin/$name; done; chown -R "$2" .`, h.Path("image"), busybox, fmt.Sprint(h.uid))
	h.Check(err)
	out, status := h.run(startContainer)
	if status != 0 {
		t.Skipf("%s cannot start a container here: %s", name, out)
	}
	return h
}

// run runs a line of shell with the recipes on the PATH, and the image in $image.
func (h containerHost) run(line string) (string, int) {
	h.T.Helper()
	line = fmt.Sprintf(`export PATH=%s:%s:$PATH HOME=$PWD TMPDIR=$PWD image=%s
		export ENROOT_DATA_PATH=%s ENROOT_RUNTIME_PATH=$PWD/enroot ENROOT_CACHE_PATH=$PWD/enroot
		%s`, h.Path("recipes"), h.runtimeDir, h.Path("image"), h.Dir, line)
	if h.uid == os.Geteuid() {
		return h.finish(h.start(line))
	}
	return h.finish(h.startAs(uint32(h.uid), line))
}

// sees requires that the CUDA program in a line of shell gets just these cards.
func (h containerHost) sees(line, cards string) {
	h.T.Helper()
	out, status := h.run(line)
	if status != 0 || !strings.Contains(out, "sees ["+cards+"]") {
		h.T.Errorf("%s: want [%s], got status %d and:\n%s", line, cards, status, out)
	}
}

// checkRecipe runs a command on all the GPUs of a qwrap, and as one of its workers.
func (h containerHost) checkRecipe(command string) {
	h.T.Helper()
	h.sees("qwrap --gpu 2 "+command, "GPU-c")
	h.sees("qwrap --gpu 1,3 "+command, "GPU-b,GPU-d")
	h.sees("qwrap --gpu 1,3 env CUDA_VISIBLE_DEVICES=3 qwrap "+command, "GPU-d")
	h.sees("qwrap --gpu 1,3 env OMPI_COMM_WORLD_LOCAL_RANK=1 qwrap --per-rank "+command, "GPU-d")
}

// onBoth runs a test on a runtime's stand-in, and on the runtime itself.
func onBoth(t *testing.T, name, startContainer string, test func(h containerHost)) {
	t.Parallel()
	t.Run("stand-in", func(t *testing.T) {
		t.Parallel()
		test(withStandIns(t, ""))
	})
	t.Run("real", func(t *testing.T) {
		t.Parallel()
		test(withRealRuntime(t, name, startContainer))
	})
}

func TestContainersOfApptainer(t *testing.T) {
	onBoth(t, "apptainer", "apptainer exec $image /bin/true", func(h containerHost) {
		const cuda = " $image /bin/cuda"
		for _, recipe := range []string{"apptainer.sh", "apptainer.sh --cleanenv", "apptainer.sh --containall"} {
			h.checkRecipe(recipe + cuda)
			h.sees("qwrap --cpu "+recipe+cuda, "")
			h.sees("qwrap --gpu 1,3 env CUDA_VISIBLE_DEVICES=3 "+recipe+cuda, "GPU-d")
			h.sees("qwrap --gpu 1,3 env APPTAINERENV_CUDA_VISIBLE_DEVICES=3 "+recipe+cuda, "GPU-d")
		}
		const clean = " apptainer.sh --cleanenv"
		h.sees("qwrap --gpu 1,3 env SINGULARITYENV_CUDA_VISIBLE_DEVICES=3"+clean+cuda, "GPU-d")
		h.sees("qwrap --gpu 1,3"+clean+" --env CUDA_VISIBLE_DEVICES=3"+cuda, "GPU-d")
		h.sees("qwrap --gpu 1,3 env CUDA_VISIBLE_DEVICES="+clean+cuda, "")
		h.sees("qwrap --gpu 1,3 env -u CUDA_VISIBLE_DEVICES"+clean+cuda, "GPU-b,GPU-d")
		h.sees("APPTAINERENV_CUDA_VISIBLE_DEVICES=0 qwrap --gpu 1,3"+clean+cuda, "GPU-b,GPU-d")
		h.checkRecipe("apptainer-nvccli.sh" + cuda)

		// The limits that docs/containers.md names, each with its cure.
		h.sees("qwrap --gpu 2 apptainer exec --nvccli --contain"+cuda, "")
		own := clean + " --env-file " + h.Write("own.env", "MINE=1\n")
		h.sees("qwrap --gpu 2"+own+cuda, "GPU-c")
		h.sees("qwrap --gpu 1,3"+own+cuda, "GPU-a,GPU-b,GPU-c,GPU-d")
		h.sees("qwrap --gpu 1,3 sh -c '"+own+" --env CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"+cuda+"'", "GPU-b,GPU-d")
		h.sees("qwrap --gpu 2 env CUDA_VISIBLE_DEVICES="+clean+cuda, "GPU-c")
		h.sees("qwrap --gpu 2 qwrap --cpu"+clean+cuda, "")
	})
}

func TestContainersOfPodman(t *testing.T) {
	onBoth(t, "podman", "podman run --rm --rootfs $image /bin/true", func(h containerHost) {
		h.checkRecipe("podman.sh --rootfs $image /bin/cuda")
		h.sees("qwrap --cpu podman.sh --rootfs $image /bin/cuda", "")
		h.sees("qwrap --gpu 2 podman run --rm --device 'nvidia.com/gpu={uuids}' --rootfs $image /bin/cuda", "GPU-c")
	})
}

func TestContainersOfEnroot(t *testing.T) {
	onBoth(t, "enroot", "ENROOT_RESTRICT_DEV=y enroot start image /bin/true", func(h containerHost) {
		h.sees("qwrap --cpu enroot.sh image /bin/cuda", "")
		h.checkRecipe("enroot.sh image /bin/cuda")
		h.sees("qwrap --gpu 2 enroot start image /bin/cuda", "GPU-a,GPU-b,GPU-c,GPU-d") // what the recipe prevents
		h.checkRecipe("env ENROOT_RESTRICT_DEV=y enroot.sh image /bin/cuda")
		h.sees("qwrap --gpu 2 env ENROOT_RESTRICT_DEV=y enroot start image /bin/cuda", "GPU-c")
	})
}

func TestContainersOfDocker(t *testing.T) {
	t.Parallel()
	h := withStandIns(t, "")
	h.checkRecipe("docker.sh $image /bin/cuda")
	h.sees("qwrap --cpu docker.sh $image /bin/cuda", "")
	h.sees(`qwrap --gpu 1,3 docker run --gpus '"device={uuids}"' $image /bin/cuda`, "GPU-b,GPU-d")
}

// The real client talks to a mock engine, which refuses each container with the devices that it asks for.
func TestContainersOfDockersOwnClient(t *testing.T) {
	t.Parallel()
	client, err := exec.LookPath("docker")
	if err != nil {
		t.Skip("docker is not installed")
	}
	h := withStandIns(t, "")
	version, _ := cluster.Exec(client, "--version")
	if !strings.HasPrefix(version, "Docker") {
		t.Skip("this docker is another program: ", version)
	}
	listener, err := net.Listen("unix", h.Path("engine"))
	h.Check(err)
	engine := &http.Server{ReadTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Api-Version", "1.44")
		var container struct {
			HostConfig struct {
				DeviceRequests []struct{ DeviceIDs []string }
			}
		}
		if err := json.NewDecoder(r.Body).Decode(&container); err == nil {
			http.Error(w, fmt.Sprint("asked for ", container.HostConfig.DeviceRequests), http.StatusBadRequest)
		}
	})}
	go func() { _ = engine.Serve(listener) }()
	defer engine.Close()

	h.runtimeDir = filepath.Dir(client)
	for command, want := range map[string]string{
		"--gpu 1,3 docker.sh":                            "[{[GPU-b GPU-d]}]",
		`--gpu 1,3 docker run --gpus '"device={uuids}"'`: "[{[GPU-b GPU-d]}]",
		"--cpu docker.sh":                                "[]",
	} {
		out, _ := h.run("DOCKER_HOST=unix://" + h.Path("engine") + " qwrap " + command + " image")
		contains(t, out, "asked for "+want)
	}
}

func TestContainersAreNotStartedOutsideAnAllocation(t *testing.T) {
	t.Parallel()
	h := withStandIns(t, "")
	for _, recipe := range []string{"apptainer-nvccli.sh", "docker.sh", "podman.sh", "enroot.sh", "mps.sh"} {
		out, status := h.run(recipe + " $image /bin/cuda")
		if status == 0 || !strings.Contains(out, "qwrap") {
			t.Errorf("%s: status %d: %s", recipe, status, out)
		}
	}
}

func TestMPSOfAJob(t *testing.T) {
	t.Parallel()
	h := withStandIns(t, "")
	h.checkRecipe("mps.sh cuda")
	h.sees("qwrap --gpu 2 mps.sh apptainer.sh $image /bin/cuda", "GPU-c")
	h.sees("qwrap --gpu 1,3 mps.sh env CUDA_VISIBLE_DEVICES=GPU-d qwrap cuda", "GPU-d")
	h.sees("qwrap --gpu 1,3 mps.sh qwrap cuda", "GPU-b")
	h.sees("qwrap --gpu 1,3 mps.sh env OMPI_COMM_WORLD_LOCAL_RANK=1 qwrap --per-rank apptainer.sh $image /bin/cuda", "GPU-d")

	out, status := h.run(`qwrap mps.sh sh -c 'exit 7'`)
	equal(t, "the command's status", status, 7)
	contains(t, out, "the MPS daemon has quit")
	out, _ = h.run(`qwrap mps.sh sh -c 'kill $PPID'`)
	contains(t, out, "the MPS daemon has quit")
}

func TestMPSOfTheSite(t *testing.T) {
	t.Parallel()
	const client = `export CUDA_MPS_PIPE_DIRECTORY=$PWD; CUDA_VISIBLE_DEVICES=2,3,0 nvidia-cuda-mps-control -d; qwrap --gpu 2 cuda`
	withStandIns(t, "[gpus]\nshared_mps = true").sees(client, "GPU-c")
	withStandIns(t, "").sees(client, "GPU-a") // what the setting prevents
}

func TestContainersAndMPSInAJob(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{Bare: true})
	installRecipes(c.Installation, "[gpus]\nexclude = [0, 2]")
	c.Setup()
	job := c.Alice().Qsub("-l", "gpu=2", "-v", "APPTAINERENV_CUDA_VISIBLE_DEVICES=0", c.Write("job.sh", `#!/bin/bash
cd `+c.Dir+`; PATH=$PWD/recipes:$PWD/stand-ins:$PATH
echo "apptainer $(apptainer.sh --containall image /bin/cuda)"
for gpu in ${CUDA_VISIBLE_DEVICES//,/ }; do
	echo "worker $gpu $(CUDA_VISIBLE_DEVICES=$gpu apptainer.sh --cleanenv image /bin/cuda)"
	echo "docker $gpu $(CUDA_VISIBLE_DEVICES=$gpu qwrap docker.sh image /bin/cuda)"
done
echo "by UUID $(CUDA_VISIBLE_DEVICES=GPU-d qwrap cuda)"
for rank in 0 1; do echo "rank $rank $(OMPI_COMM_WORLD_LOCAL_RANK=$rank mps.sh qwrap --per-rank docker.sh image /bin/cuda)"; done
for rank in 0 1; do echo "client $rank $(OMPI_COMM_WORLD_LOCAL_RANK=$rank mps.sh qwrap --per-rank cuda)"; done
`))
	c.AssertClean()
	contains(t, c.Alice().Log(job), "apptainer sees [GPU-b,GPU-d]", "worker 1 sees [GPU-b]", "worker 3 sees [GPU-d]",
		"docker 1 sees [GPU-b]", "docker 3 sees [GPU-d]", "by UUID sees [GPU-d]",
		"rank 0 sees [GPU-b]", "rank 1 sees [GPU-d]", "client 0 sees [GPU-b]", "client 1 sees [GPU-d]")
}
