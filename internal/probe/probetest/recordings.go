package probetest

import (
	"cmp"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

//go:embed testdata/*.xml
var ownRecordings embed.FS

// ReferenceDir is the directory of other people's data about NVIDIA's cards.
func ReferenceDir(t testing.TB) string {
	t.Helper()
	return SharedDir(t, "nvidia")
}

// SharedDir is a directory of other people's data, which lies beside the checkout.
// Without it the test is skipped, or fails if CI is set.
func SharedDir(t testing.TB, name string) string {
	t.Helper()
	root, err := tool("go", nil, "list", "-m", "-f", "{{.Dir}}")
	if err != nil {
		t.Fatal(err)
	}
	dir := filepath.Join(strings.TrimSpace(root), "../shared", name)
	if _, err := os.Stat(dir); err != nil {
		if os.Getenv("CI") != "" {
			t.Fatal("the reference data is missing:", err)
		}
		t.Skip("the reference data is missing:", err)
	}
	return dir
}

// Recording returns output of a real nvidia-smi: our own, or else a file of ReferenceDir's captures.
func Recording(t testing.TB, name string) string {
	t.Helper()
	data, err := fs.ReadFile(ownRecordings, "testdata/"+name)
	if err != nil {
		data, err = os.ReadFile(filepath.Join(ReferenceDir(t), "captures", name))
	}
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// Transcript reads a recording of several commands on a host with one card. It returns the text of
// nvidia-smi -q in one phase, "idle" or "load", rewritten as XML, and the output of nvidia-smi -L.
func Transcript(t testing.TB, name, phase string) (xml, list string) {
	t.Helper()
	recording := Recording(t, name)
	output := func(title string) string {
		_, rest, found := strings.Cut(recording, "# "+title+"\n")
		if !found {
			t.Fatalf("%s has no section %q", name, title)
		}
		_, rest, _ = strings.Cut(rest, "####\n")
		rest, _, _ = strings.Cut(rest, "\n####")
		return rest
	}
	_, card, _ := strings.Cut(output(phase+" :: query (-q)"), "\nGPU ")
	id, card, _ := strings.Cut(card, "\n")
	return fmt.Sprintf("<nvidia_smi_log><gpu id=%q>%s</gpu></nvidia_smi_log>", id, cardXML(card)), output("capabilities :: list (-L)")
}

// cardXML converts the fields that decide whether a card can be given out. Indentation shows what a field belongs to.
func cardXML(text string) string {
	tags := map[string]string{
		"Product Name": "product_name", "GPU UUID": "uuid", "Display Active": "display_active", "Persistence Mode": "persistence_mode",
		"Addressing Mode": "addressing_mode", "Compute Mode": "compute_mode", "GPU Recovery Action": "gpu_recovery_action",
		"MIG Mode": "mig_mode", "Current": "current_mig",
		"MIG Device": "mig_device", "Index": "index", "GPU Instance ID": "gpu_instance_id", "Compute Instance ID": "compute_instance_id",
		"FB Memory Usage": "fb_memory_usage", "Shared FB Memory Usage": "fb_memory_usage", "Total": "total", "Reserved": "reserved", "Used": "used",
		"Utilization": "utilization", "GPU": "gpu_util",
		"Fabric": "fabric", "State": "state", "Status": "status", "Health": "health", "Summary": "summary",
	}
	text, processes, _ := strings.Cut(text, "\n    Processes")
	var xml strings.Builder
	var endTags []string // of the groups around the current line
	for line := range strings.Lines(text) {
		depth := (len(line)-len(strings.TrimLeft(line, " ")))/4 - 1
		for ; len(endTags) > max(depth, 0); endTags = endTags[:len(endTags)-1] {
			xml.WriteString(endTags[len(endTags)-1])
		}
		label, value, _ := strings.Cut(line, " : ")
		tag := cmp.Or(tags[strings.TrimSpace(label)], "other")
		xml.WriteString("<" + tag + ">" + strings.TrimSpace(value))
		endTags = append(endTags, "</"+tag+">")
	}
	slices.Reverse(endTags)
	inList := strings.NewReplacer("<mig_device>", "<mig_devices><mig_device>", "</mig_device>", "</mig_device></mig_devices>")
	return inList.Replace(xml.String()+strings.Join(endTags, "")) + processesXML(processes)
}

// processesXML converts a flat list, in which each process starts with its GPU instance.
func processesXML(text string) string {
	tags := map[string]string{
		"GPU instance ID": "gpu_instance_id", "Compute instance ID": "compute_instance_id",
		"Process ID": "pid", "Type": "type", "Name": "process_name", "Used GPU Memory": "used_memory",
	}
	var xml strings.Builder
	for _, process := range strings.Split(text, "GPU instance ID")[1:] {
		xml.WriteString("<process_info>")
		for line := range strings.Lines("GPU instance ID" + process) {
			label, value, _ := strings.Cut(line, " : ")
			if tag, ok := tags[strings.TrimSpace(label)]; ok {
				fmt.Fprintf(&xml, "<%s>%s</%[1]s>", tag, strings.TrimSpace(value))
			}
		}
		xml.WriteString("</process_info>")
	}
	return "<processes>" + xml.String() + "</processes>"
}
