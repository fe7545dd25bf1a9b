package nvidia

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/probe/probetest"
)

func report(cards ...string) string {
	return `<?xml version="1.0" ?><nvidia_smi_log>` + strings.Join(cards, "") + "</nvidia_smi_log>"
}

func smiGPU(n int, more string) string {
	return fmt.Sprintf(`<gpu id="0000FEED:0%d:00.0"><uuid>GPU-%[1]d</uuid>%s</gpu>`, n, more)
}

// fakeSMI prints the answer for its arguments, and fails as a lost GPU makes it when there is none.
func fakeSMI(t *testing.T, answers map[string]string) Prober {
	p := prober(t, config.NvidiaSMI)
	path := script(t, "nvidia-smi", `cat "${0%/*}/$*" 2>/dev/null || { echo "GPU is lost"; exit 15; }`)
	for args, answer := range answers {
		probetest.Check(t, os.WriteFile(filepath.Join(filepath.Dir(path), args), []byte(answer), 0o644))
	}
	p.Config.NvidiaSMI = config.Path(path)
	return p
}

func known(n *int64) string {
	if n == nil {
		return "?"
	}
	return fmt.Sprint(*n)
}

func summary(d gpu.Device) string {
	processes := "?"
	if d.Processes != nil {
		processes = fmt.Sprintf("%d+%d", len(d.Computing()), len(d.Processes)-len(d.Computing()))
	}
	return fmt.Sprintf("%.12s %s %s %s/%s %s %s display=%v mig=%v",
		d.UUID, d.BusID, d.Model(), known(d.MemoryUsedMiB), known(d.MemoryTotalMiB), processes, d.ComputeMode, d.DrivesDisplay(), d.MIG)
}

func TestCaptures(t *testing.T) {
	for name, want := range map[string]string{
		"h200-idle.xml":              "GPU-00000000 0000:00:06.0 H200 0/143771 0+0 default display=false mig=false",
		"h200-busy.xml":              "GPU-00000000 0000:00:06.0 H200 41487/143771 1+0 default display=false mig=false",
		"telegraf/gtx-1070-ti.xml":   "GPU-f9ba66fc 0000:01:00.0 GTX_1070_Ti 42/4096 ? default display=false mig=false",
		"telegraf/quadro-p400.xml":   "GPU-8f750be4 0000:43:00.0 Quadro_P400 0/1998 0+0 default display=false mig=false",
		"telegraf/tesla-t4.xml":      "GPU-d37e67a5 0000:00:1e.0 T4 1032/15360 1+1 default display=false mig=false",
		"telegraf/rtx-3080-v12.xml":  "GPU-19d6d965 0000:04:00.0 RTX_3080 1128/10240 0+5 default display=true mig=false",
		"telegraf/rtx-3090-v12.xml":  "GPU-12345678 0000:00:10.0 RTX_3090 1/24576 0+0 default display=false mig=false",
		"telegraf/a100-sxm4-v12.xml": "GPU-513536b6 0000:01:00.0 A100-SXM4-80GB 50/81920 0+0 default display=false mig=true",
	} {
		t.Run(name, func(t *testing.T) {
			recording := probetest.Recording(t, name)
			inventory, err := smi(func(args ...string) ([]byte, error) {
				if args[0] == "-L" {
					return nil, nil
				}
				return []byte(recording), nil
			}).inventory()
			probetest.Check(t, err)
			probetest.Check(t, probe.Normalize(inventory.GPUs))
			if len(inventory.GPUs) != 1 || summary(inventory.GPUs[0]) != want {
				t.Fatalf("got  %s\nwant %s", summary(inventory.GPUs[0]), want)
			}
			probetest.WantJSON(t, inventory.GPUs[0].Health, "{}")
		})
	}
}

// The first two slices are compute instances of one GPU instance, and the second runs three programs.
func TestCapturedMIG(t *testing.T) {
	xml, list := probetest.Transcript(t, "nvidia_gpu_exporter/h200-mig.txt", "load")
	var got []string
	for _, unit := range gpu.Units(probed(t, fakeSMI(t, map[string]string{"-q -x": xml, "-L": list}), probe.Full).GPUs) {
		got = append(got, fmt.Sprintf("%s %.12s %s %d/%d %d", unit.Label(), unit.UUID, unit.Model(), *unit.MemoryUsedMiB, *unit.MemoryTotalMiB, len(unit.Processes)))
	}
	probetest.WantJSON(t, got, `['0:0 MIG-00000000 H200_MIG_1c.3g.71gb 35/23808 0','0:1 MIG-00000001 H200_MIG_2c.3g.71gb 16925/47616 3',
		'0:2 MIG-00000002 H200_MIG_2g.35gb 17/33280 0','0:3 MIG-00000003 H200_MIG_1g.18gb 9/16384 0','0:4 MIG-00000004 H200_MIG_1g.18gb 9/16384 0']`)
}

const (
	splitCard = `<product_name>A30</product_name><mig_mode><current_mig>Enabled</current_mig></mig_mode><mig_devices>
		<mig_device><index>0</index><gpu_instance_id>3</gpu_instance_id><compute_instance_id>0</compute_instance_id></mig_device>
		<mig_device><index>1</index><gpu_instance_id>4</gpu_instance_id><compute_instance_id>0</compute_instance_id></mig_device>
		</mig_devices><processes><process_info><gpu_instance_id>4</gpu_instance_id><compute_instance_id>0</compute_instance_id>
		<pid>9</pid><type>M+C</type><process_name>./a&b<c` + "\x1b\xff" + `</process_name></process_info></processes>`
	splitList = "GPU 0: A30 (UUID: GPU-1)\n  MIG 1g.6gb   Device  0: (UUID: MIG-a)\n  MIG 2g.12gb  Device  1: (UUID: MIG-b)\n"
)

func TestSMISlicesGetTheirOwnProcesses(t *testing.T) {
	card := probed(t, fakeSMI(t, map[string]string{
		"-q -x": report(smiGPU(1, splitCard)), "-L": splitList,
		"--query-gpu=pci.bus_id,compute_cap --format=csv,noheader": "0000FEED:01:00.0, 8.0\n",
	}), probe.Occupancy).GPUs[0]
	probetest.WantJSON(t, card.Capability, "8")
	probetest.WantJSON(t, card.Slices, `[{'uuid':'MIG-a','name':'A30 MIG 1g.6gb','processes':[],'unreadable':true,'gpu_instance':3},
		{'uuid':'MIG-b','name':'A30 MIG 2g.12gb','processes':[{'pid':9,'type':'compute','name':'a\u0026b\u003cc��'}],'unreadable':true,'gpu_instance':4}]`)
}

func TestSMIHealth(t *testing.T) {
	nested := func(path, value string) string {
		tags := strings.Split(path, ">")
		for i := range tags {
			value = fmt.Sprintf("<%s>%s</%[1]s>", tags[len(tags)-1-i], value)
		}
		return value
	}
	for _, c := range [][3]string{
		{"gpu_recovery_action", "Reset", "{'needs_reset':true}"},
		{"gpu_recovery_action", "None", "{}"},
		{"gpu_reset_status>reset_required", "Yes", "{'needs_reset':true}"},
		{"utilization>gpu_util", "[GPU requires reset]", "{'needs_reset':true}"},
		{"fb_memory_usage>total", "GPU is lost", "{'lost':'GPU is lost'}"},
		{"ecc_errors>volatile>dram_uncorrectable", "2", "{'ecc_errors':2}"},
		{"ecc_errors>volatile>double_bit>total", "1", "{'ecc_errors':1}"},
		{"ecc_errors>aggregate>dram_uncorrectable", "2", "{}"},
		{"remapped_rows>remapped_row_pending", "Yes", "{'remap_pending':true}"},
		{"remapped_rows>remapped_row_failure", "Yes", "{'remap_failed':true}"},
		{"retired_pages>pending_retirement", "Yes", "{'remap_pending':true}"},
	} {
		parsed, err := parseReport([]byte(report(smiGPU(1, nested(c[0], c[1])))))
		probetest.Check(t, err)
		probetest.WantJSON(t, parsed.Cards[0].health(), c[2])
	}
}

func TestSMIFabric(t *testing.T) {
	const completed = "<state>Completed</state><status>Success</status>"
	for fabric, want := range map[string]string{
		"":                                       "",
		"<state>N/A</state><status>N/A</status>": "",
		"<state>Not Supported</state>":           "",
		completed:                                "",
		completed + "<health><summary>Limited Capacity</summary><bandwidth>Degraded</bandwidth></health>": "",
		"<state>Not Started</state><status>N/A</status>":                                                  gpu.FabricNotReady,
		"<state>In Progress</state><status>N/A</status>":                                                  gpu.FabricNotReady,
		"<state>Completed</state><status>Insufficient Resources</status>":                                 gpu.FabricFailed,
		completed + "<health><summary>Unhealthy</summary></health>":                                       gpu.FabricUnhealthy,
		completed + "<health><route_unhealthy>True</route_unhealthy></health>":                            gpu.FabricUnhealthy,
	} {
		parsed, err := parseReport([]byte(report(smiGPU(1, "<fabric>"+fabric+"</fabric>"))))
		probetest.Check(t, err)
		if got := parsed.Cards[0].health().Fabric; got != want {
			t.Errorf("%s: got %q, want %q", fabric, got, want)
		}
	}
}

// Each card here is in use, or may be. That must show as memory, as a process, or as unreadable.
func TestSMIFormatsNeverReadAsIdle(t *testing.T) {
	memory := func(tag, used string) string {
		return fmt.Sprintf("<%s><total>4096 MiB</total><used>%s</used></%[1]s>", tag, used)
	}
	const process = "<process_info><pid>9</pid><process_name>train</process_name></process_info>"
	noFigure := memory("fb_memory_usage", "N/A")
	for name, c := range map[string]struct{ xml, want string }{
		"old memory tag":         {memory("memory_usage", "900 MB"), "used=900 computing=0 unreadable=false"},
		"old process tag":        {noFigure + "<compute_processes>" + process + "</compute_processes>", "used=? computing=1 unreadable=false"},
		"MPS client":             {noFigure + "<processes><process_info><type>M+C</type></process_info></processes>", "used=? computing=1 unreadable=false"},
		"unknown process type":   {noFigure + "<processes><process_info><type>X</type></process_info></processes>", "used=? computing=1 unreadable=false"},
		"unknown unit":           {memory("fb_memory_usage", "3 GiB") + "<processes/>", "used=? computing=0 unreadable=true"},
		"unknown memory tag":     {memory("vram", "900 MiB") + "<processes/>", "used=? computing=0 unreadable=true"},
		"unknown process tag":    {noFigure + "<processes><client><pid>9</pid></client></processes>", "used=? computing=0 unreadable=true"},
		"no list, and no figure": {noFigure + "<processes>N/A</processes>", "used=? computing=0 unreadable=true"},
		"no list, system memory": {memory("fb_memory_usage", "900 MiB") + "<addressing_mode>ATS</addressing_mode>", "used=900 computing=0 unreadable=true"},
	} {
		card := probed(t, fakeSMI(t, map[string]string{"-q -x": report(smiGPU(1, c.xml))}), probe.Occupancy).GPUs[0]
		if got := fmt.Sprintf("used=%s computing=%d unreadable=%v", known(card.MemoryUsedMiB), len(card.Computing()), card.Unreadable); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
	_, err := parseReport([]byte(report("<attached_gpus>2</attached_gpus><device/><device/>")))
	probetest.WantError(t, err, "describes none")
}

func TestSMIUnifiedMemory(t *testing.T) {
	const gb10 = "<product_name>NVIDIA GB10</product_name><fb_memory_usage><total>N/A</total><used>N/A</used></fb_memory_usage><processes/>"
	card := probed(t, fakeSMI(t, map[string]string{"-q -x": report(smiGPU(1, gb10))}), probe.Occupancy).GPUs[0]
	probetest.WantJSON(t, card.MemoryTotalMiB, fmt.Sprint(hostMemoryMiB(t)))
	if free := card.FreeMiB(); !card.SystemMemory || card.Unreadable || free == nil || *free <= 0 || *free >= *card.MemoryTotalMiB {
		t.Errorf("%s MiB are free on %+v", known(free), card)
	}
}

func hostMemoryMiB(t *testing.T) (mib int64) {
	meminfo, err := os.ReadFile("/proc/meminfo")
	probetest.Check(t, err)
	var kib int64
	_, err = fmt.Sscanf(string(meminfo), "MemTotal: %d", &kib)
	probetest.Check(t, err)
	return kib / 1024
}

func TestSMIOldCard(t *testing.T) {
	xml := report(`<gpu id="FEED:01:00.0"><uuid>N/A</uuid><minor_number>N/A</minor_number><processes>N/A</processes></gpu>`)
	probetest.WantJSON(t, probed(t, fakeSMI(t, map[string]string{"-q -x": xml}), probe.Full).GPUs, "[{'bus_id':'feed:01:00.0','unreadable':true}]")
}

func TestSMILostCardHidesNoOther(t *testing.T) {
	for _, address := range []string{"gpu feed:02:00.0", "GPUFEED:02:00.0", "GPU1: FEED:02:00.0"} {
		p := fakeSMI(t, map[string]string{
			"-L": "GPU 0: T4 (UUID: GPU-1)\r\nUnable to determine the device handle for " + address + ": Unknown Error\n" +
				"GPU 2: T4 (UUID: GPU-3)\nGPU 3: T4 (UUID: GPU-4)\n",
			"-q -x -i GPU-1": report(smiGPU(1, "")), "-q -x -i GPU-3": report(smiGPU(3, "")),
		})
		probetest.WantJSON(t, probed(t, p, probe.Occupancy).GPUs, `[{'uuid':'GPU-1','bus_id':'feed:01:00.0','unreadable':true},{'bus_id':'feed:02:00.0','lost':'Unknown Error'},
			{'uuid':'GPU-3','bus_id':'feed:03:00.0','unreadable':true},
			{'uuid':'GPU-4','bus_id':'feed:03:00.0+','name':'T4','lost':'nvidia-smi ended with status 15: GPU is lost'}]`)
	}
}

func TestSMIFailures(t *testing.T) {
	for body, want := range map[string]string{
		"echo version mismatch; exit 18": "status 18: version mismatch",
		"echo '<nvidia_smi_log><gpu'":    "output of nvidia-smi -q -x",
		"echo '<html/>'":                 "output of nvidia-smi -q -x",
		"kill -SEGV $$":                  "signal 11",
		"yes":                            "too large",
	} {
		p := prober(t, config.NvidiaSMI)
		p.Config.NvidiaSMI = config.Path(script(t, "nvidia-smi", `[ "$1" = -L ] && exit 1; `+body))
		_, err := p.Probe(t.Context(), probe.Occupancy)
		probetest.WantError(t, err, want)
	}
	p := prober(t, config.NvidiaSMI)
	p.Config.NvidiaSMI = config.Path(script(t, "nvidia-smi", "echo No devices were found; exit 6"))
	probetest.WantJSON(t, len(probed(t, p, probe.Occupancy).GPUs), "0")
}

func TestChildrenGetNoneOfOurEnvironment(t *testing.T) {
	t.Setenv("CUDA_VISIBLE_DEVICES", "1")
	t.Setenv("LD_LIBRARY_PATH", "/mine:/toolkit/stubs:relative")
	out, err := prober(t, config.Auto).output(t.Context(), "/usr/bin/env")
	probetest.Check(t, err)
	if env := string(out); regexp.MustCompile("CUDA|stubs|relative").MatchString(env) || strings.Contains(env, "/mine") != (os.Geteuid() != 0) {
		t.Errorf("environment:\n%s", env)
	}
}

func TestOnlyUsersFindSMIInTheirPath(t *testing.T) {
	if _, err := (Prober{}).findSMI(); err == nil {
		t.Skip("a real nvidia-smi comes first")
	}
	mine := script(t, "nvidia-smi", "")
	t.Setenv("PATH", filepath.Dir(mine))
	if path, _ := (Prober{}).findSMI(); (path == mine) != (os.Geteuid() != 0) {
		t.Errorf("uid %d found %q", os.Geteuid(), path)
	}
}

func FuzzSMI(f *testing.F) {
	f.Add(report(smiGPU(1, splitCard)), splitList)
	f.Add("", "GPU 0: T4 (UUID: N/A)\nUnable to determine the device handle for gpu 0000:02:00.0: Unknown Error")
	f.Fuzz(func(t *testing.T, xml, list string) {
		inventory, err := smi(func(args ...string) ([]byte, error) {
			if args[0] == "-L" {
				return []byte(list), nil
			}
			return []byte(xml), nil
		}).inventory()
		if err == nil && probe.Normalize(inventory.GPUs) == nil {
			probetest.WantDistinct(t, inventory)
		}
	})
}

func FuzzCapabilities(f *testing.F) {
	f.Add("00000000:03:00.0, 8.6\n00000000:04:00.0, NaN\n")
	f.Fuzz(func(t *testing.T, out string) {
		for id, capability := range parseCapabilities(out) {
			if id == "" || !(capability > 0) {
				t.Errorf("%q has capability %v", id, capability)
			}
		}
	})
}
