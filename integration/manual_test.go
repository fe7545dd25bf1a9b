package integration

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
)

// shellBlocks lists the blocks of a page of the manual that are marked as sh.
func shellBlocks(in *cluster.Installation, page string) []string { return codeBlocks(in, page, "sh") }

func codeBlocks(in *cluster.Installation, page, language string) (blocks []string) {
	data, err := os.ReadFile(filepath.Join(cluster.Checkout(), "docs", page))
	in.Check(err)
	for _, rest := range strings.Split(string(data), "```"+language+"\n")[1:] {
		block, _, _ := strings.Cut(rest, "```")
		blocks = append(blocks, block)
	}
	return blocks
}

func TestTheFirstPagesWorkAsPrinted(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 2, Bare: true})
	admin := shellBlocks(c.Installation, "first-cluster.md")
	steps, undo := strings.Join(admin[:len(admin)-1], ""), admin[len(admin)-1]
	contains(t, c.Root().MustSh(steps), "2 GPUs can be had", "1 host: 2 GPUs free")
	contains(t, c.Alice().MustSh(strings.Join(shellBlocks(c.Installation, "first-job.md"), "")), "has been submitted", "T10")
	c.AssertClean()
	contains(t, c.Alice().MustSh("cat hello.sh.o1 hello.sh.e1"), "My GPU is number 0\n", "gpulease: GPU 0 (Tesla T10): held")
	c.Root().MustSh(undo)
	equal(t, "the prolog after the undo", strings.Contains(c.Root().Must("qconf", "-sq", "all.q"), "launch"), false)
}

func TestEveryLinkInTheManualLeadsSomewhere(t *testing.T) {
	t.Parallel()
	link, notInAnchor := regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`), regexp.MustCompile(`[^\w\n -]`)
	for _, pattern := range []string{"README.md", "docs/*.md", "examples/*/README.md"} {
		pages, _ := filepath.Glob(filepath.Join(cluster.Checkout(), pattern))
		equal(t, "there are pages like "+pattern, len(pages) > 0, true)
		for _, page := range pages {
			text, _ := os.ReadFile(page)
			for _, match := range link.FindAllStringSubmatch(string(text), -1) {
				target := page
				if match[1] != "" {
					target = filepath.Join(filepath.Dir(page), match[1])
				}
				_, err := os.Stat(target)
				content, _ := os.ReadFile(target)
				anchors := strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(string(content)), ""), " ", "-")
				if err != nil || match[2] != "" && !strings.Contains(anchors, "\n-"+match[2]+"\n") {
					t.Errorf("%s: %s leads nowhere", filepath.Base(page), match[0])
				}
			}
		}
	}
}
