package page

import (
	"crypto/sha256"
	"encoding/base64"
	"strings"
	"testing"
)

// The hashes are written out in page.html, because crypto/sha256 would add 300 kB to the program.
func TestThePolicyAllowsThePagesOwnScriptAndStyle(t *testing.T) {
	for directive, source := range map[string]string{"script-src": script(), "style-src": style} {
		sum := sha256.Sum256([]byte(source))
		want := directive + " 'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "';"
		if !strings.Contains(frame, want) {
			t.Errorf("the Content-Security-Policy in web/page.html must have: %s", want)
		}
	}
}
