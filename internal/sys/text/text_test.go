package text

import (
	"os/exec"
	"strings"
	"testing"
	"time"
)

func TestQuoteSurvivesAShell(t *testing.T) {
	words := []string{"", "a b", "it's", "$(id)`id`;*", "a\nb", "\xff", "0,1", "~", "a$b"}
	out, err := exec.Command("sh", "-c", Command(append([]string{"printf", "[%s]"}, words...)...)).Output()
	if want := "[" + strings.Join(words, "][") + "]"; err != nil || string(out) != want {
		t.Errorf("got %q, %v", out, err)
	}
}

func TestFormats(t *testing.T) {
	for got, want := range map[string]string{
		Plain("a\x1b[2J\n\u202eé b"): "a?[2J??é b", Cut("abcdé", 5): "abcdé", Cut("ébcdef", 3): "éb…",
		Age(-time.Second): "0s", Age(425 * time.Second): "7m05s", Age(244 * time.Hour): "10d04h",
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
