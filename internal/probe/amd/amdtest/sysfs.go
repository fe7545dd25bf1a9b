// Package amdtest gives tests a sysfs with AMD GPUs, recorded or made up, and a model of ROCm's filters.
package amdtest

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/gpulease/gpulease/internal/probe/probetest"
)

// Sysfs is a directory that stands for /sys.
type Sysfs struct {
	T   testing.TB
	Dir string
}

// The directories of the compute driver.
const (
	NodesDir   = "class/kfd/kfd/topology/nodes"
	ProcessDir = "class/kfd/kfd/proc"
)

// Recordings is the directory of the archives of real machines.
func Recordings(t testing.TB) string {
	t.Helper()
	return filepath.Join(probetest.SharedDir(t, "amd"), "captures")
}

// Unpack makes dir a copy of a real machine's /sys.
func Unpack(t testing.TB, name, dir string) Sysfs {
	t.Helper()
	s, archive := Sysfs{t, dir}, filepath.Join(Recordings(t), name+".tar.gz")
	s.check(os.MkdirAll(dir, 0o755))
	out, err := exec.CommandContext(t.Context(), "tar", "-xzf", archive, "-C", dir, "--strip-components=2", "--no-same-owner").CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return s
}

func (s Sysfs) check(err error) {
	s.T.Helper()
	if err != nil {
		s.T.Fatal(err)
	}
}

// Write replaces a file in one step, with a line end as the kernel adds.
func (s Sysfs) Write(name, text string) {
	s.T.Helper()
	path := filepath.Join(s.Dir, name)
	s.check(os.MkdirAll(filepath.Dir(path), 0o755))
	s.check(os.WriteFile(path+"~", []byte(text+"\n"), 0o644))
	s.check(os.Rename(path+"~", path))
}

// Remove takes a file or a directory away.
func (s Sysfs) Remove(name string) {
	s.T.Helper()
	s.check(os.RemoveAll(filepath.Join(s.Dir, name)))
}

// Card describes a card to make up. The zero value of each field but Bus gives a whole MI210 without a unique_id.
type Card struct {
	Bus        int
	Partitions int
	// UniqueID is that of all its partitions, or with OwnIDs that of the first.
	UniqueID uint64
	OwnIDs   bool
	Target   int // gfx_target_version
}

// BusID is the card's address.
func (c Card) BusID() string { return fmt.Sprintf("0000:%02x:00.0", c.Bus) }

// File names one of the card's PCI files.
func (c Card) File(name string) string { return "bus/pci/devices/" + c.BusID() + "/" + name }

// GPU is a node of the compute driver.
type GPU struct {
	BusID       string
	Partition   int
	Minor, Hash int // Hash is its gpu_id
	UniqueID    uint64
}

const cardBytes = 64 << 30

// New makes up a host with one processor, and the cards in the compute driver's order. It returns their nodes.
func New(t testing.TB, dir string, cards ...Card) (s Sysfs, gpus []GPU) {
	t.Helper()
	s = Sysfs{t, dir}
	s.Write(NodesDir+"/0/properties", "cpu_cores_count 64\nsimd_count 0")
	s.check(os.MkdirAll(filepath.Join(dir, ProcessDir), 0o755))
	for _, card := range cards {
		s.addPCI(card)
		for partition := range max(card.Partitions, 1) {
			g := GPU{BusID: card.BusID(), Partition: partition, Minor: 128 + len(gpus), Hash: 1000 + len(gpus), UniqueID: card.UniqueID}
			if card.OwnIDs && card.UniqueID != 0 {
				g.UniqueID += uint64(partition)
			}
			gpus = append(gpus, g)
			s.AddNode(len(gpus), card, g)
		}
	}
	return s, gpus
}

// AddNode lists a GPU in the compute driver's topology.
func (s Sysfs) AddNode(number int, card Card, g GPU) {
	s.T.Helper()
	dir := fmt.Sprint(NodesDir, "/", number)
	s.Write(dir+"/properties", fmt.Sprintf(
		"cpu_cores_count 0\nsimd_count 416\ngfx_target_version %d\ndevice_id 29711\nlocation_id %d\ndomain 0\ndrm_render_minor %d\nunique_id %d",
		cmp.Or(card.Target, 90010), card.Bus<<8|g.Partition, g.Minor, g.UniqueID))
	s.Write(dir+"/gpu_id", fmt.Sprint(g.Hash))
	s.Write(dir+"/mem_banks/0/properties", fmt.Sprint("size_in_bytes ", cardBytes/max(int64(card.Partitions), 1)))
	s.Write(dir+"/io_links/0/properties", "type 2\nnode_to 0\nweight 20")
}

func (s Sysfs) addPCI(card Card) {
	s.T.Helper()
	mode := "SPX"
	if card.Partitions > 1 {
		mode = "CPX"
	}
	for name, text := range map[string]string{
		"vendor": "0x1002", "class": "0x038000", "uevent": "DRIVER=amdgpu\nPCI_ID=1002:740F", "product_name": "AMD Instinct MI210",
		"mem_info_vram_total": fmt.Sprint(int64(cardBytes)), "mem_info_vram_used": "10485760", "gpu_busy_percent": "0",
		"current_compute_partition": mode, "numa_node": "0",
	} {
		s.Write(card.File(name), text)
	}
}

// Metrics is a file gpu_metrics of format 1, with an energy counter at a byte offset.
func Metrics(revision byte, offset int, count uint64) string {
	data := make([]byte, 120)
	copy(data, []byte{120, 0, 1, revision})
	binary.LittleEndian.PutUint64(data[offset:], count)
	return string(data)
}

// Compute lists a process that has a queue and memory on one GPU. Like every process, it has files for all GPUs.
func (s Sysfs) Compute(pid int, on GPU, mib int64, all []GPU) {
	s.T.Helper()
	dir := fmt.Sprint(ProcessDir, "/", pid)
	for _, g := range all {
		s.Write(fmt.Sprint(dir, "/vram_", g.Hash), "0")
	}
	s.Write(fmt.Sprint(dir, "/vram_", on.Hash), fmt.Sprint(mib<<20))
	s.Write(dir+"/queues/0/gpuid", fmt.Sprint(on.Hash))
}
