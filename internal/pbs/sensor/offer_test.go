package sensor

import (
	"slices"
	"testing"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/pbstest"
)

func TestSettingsFillVnodes(t *testing.T) {
	vnodes := parseVnodes("$configversion 2\r\nn[0]: resources_available.gpu = 1\nn[1]: resources_available.gpu = 2\r\n"+
		"#n[2]: resources_available.gpu = 2\nn: resources_available.gpu = 0\nn[0]: resources_available.gpu=2\n", "gpu")
	counts := slices.DeleteFunc(Offer{Usable: 3}.settings("gpu", "n", vnodes), func(s Setting) bool { return s.Resource != "gpu" })
	pbstest.Same(t, counts, []Setting{{"n[1]", "gpu", "long", "2"}, {"n[0]", "gpu", "long", "1"}})
}

func TestEveryModelNameFindsItsCard(t *testing.T) {
	for _, name := range []string{"NVIDIA A100-SXM4-40GB", "NVIDIA GeForce RTX 3090", "NVIDIA TITAN X (Pascal)"} {
		card := gpu.Device{Name: name}
		for _, published := range client.ModelNames([]string{card.Model()}) {
			if !card.IsModel(published) {
				t.Errorf("%s does not match %s", published, name)
			}
		}
	}
	pbstest.Same(t, client.ModelNames([]string{"RTX_3090"}), []string{"RTX*", "RTX_3090", "RTX_3090*"})
}

func FuzzVnodes(f *testing.F) {
	f.Add("n[gpu]: resources_available.gpu = 4\n")
	f.Fuzz(func(t *testing.T, content string) {
		vnodes := parseVnodes(content, "gpu")
		pbstest.Same(t, len(Offer{Usable: 4}.settings("gpu", "n", vnodes)), 1+4*len(vnodes))
	})
}
