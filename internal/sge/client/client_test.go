package client

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestARefusalIsNotCrowdedOut(t *testing.T) {
	const denied = `denied: Complex attribute "gpu_time" is still referenced in host "node1".`
	dir, message := t.TempDir(), strings.Repeat("root@master removed \"gpu\" from complex list\n", 40)+denied
	for _, name := range []string{"qconf", "qstat"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte("#!/bin/sh\necho '"+message+"' >&2; exit 1"), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	c, err := Find(nil, dir)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := c.Run(t.Context(), "qconf", "-Mc"); err == nil || err.Error() != "qconf ended with status 1: "+denied {
		t.Errorf("got %v", err)
	}
}
