package ledger

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/sys/proc"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newStore(t testing.TB) Store {
	dir := t.TempDir()
	return Store{StateDir: dir, DataDir: dir, Host: "h", Receipts: filepath.Join(dir, "*.receipt")}
}

// sample is a file as a release stored it. Samples are never changed: every later release must open them whole.
func sample(t testing.TB, name string) []byte {
	data, err := os.ReadFile("testdata/" + name)
	must(t, err)
	return bytes.TrimSpace(bytes.ReplaceAll(data, []byte("BOOT"), []byte(proc.BootID())))
}

func TestStoredFormatsOpenWhole(t *testing.T) {
	s := newStore(t)
	must(t, os.WriteFile(s.ledgerFile(), sample(t, "ledger-v1.json"), 0o644))
	must(t, os.WriteFile(s.drainsFile(s.Host), sample(t, "drains-v1.json"), 0o644))
	ledger, err := s.Read()
	must(t, err)
	if again, _ := json.Marshal(ledger); !bytes.Equal(bytes.Replace(again, []byte(`"state":"ended",`), nil, 1), sample(t, "ledger-v1.json")) {
		t.Errorf("got %s", again)
	}
	drains, err := s.ReadDrains(nil)
	must(t, err)
	if again, _ := json.Marshal(drains); !bytes.Equal(again, sample(t, "drains-v1.json")) {
		t.Errorf("got %s", again)
	}
}

func TestADamagedLedgerIsNeverAnEmptyHost(t *testing.T) {
	s, whole := newStore(t), sample(t, "ledger-v1.json")
	must(t, os.WriteFile(filepath.Join(s.StateDir, "12.receipt"), whole, 0o644))
	damages := [][]byte{[]byte("{}"), []byte("null"), []byte(`{"version":1}`), make([]byte, sizeLimit+1)}
	for n := 0; n < len(whole); n += 37 {
		damages = append(damages, whole[:n])
	}
	for _, damage := range damages {
		must(t, os.WriteFile(s.ledgerFile(), damage, 0o644))
		byHand := s
		byHand.Receipts = ""
		if _, err := s.Read(); !errors.Is(err, ErrCorrupt) || byHand.Update(t.Context(), func(*Ledger) error { return nil }) == nil {
			t.Fatalf("%.40q: got %v", damage, err)
		}
		must(t, s.Update(t.Context(), func(*Ledger) error { return nil }))
		ledger, err := s.Read()
		if aside, _ := os.ReadFile(s.ledgerFile() + ".corrupt"); err != nil || len(ledger.Leases) != 1 || !bytes.Equal(aside, damage) {
			t.Fatalf("%.40q: rebuilt as %+v, %v", damage, ledger, err)
		}
	}
}

func TestALaterFormatIsLeftAloneAndAnEarlierBootForgotten(t *testing.T) {
	s := newStore(t)
	must(t, os.WriteFile(s.ledgerFile(), []byte(`{"version":2,"leases":{}}`), 0o644))
	if err := s.Update(t.Context(), func(*Ledger) error { return nil }); err == nil || !strings.Contains(err.Error(), "install the newer") {
		t.Errorf("got %v", err)
	}
	must(t, os.WriteFile(s.ledgerFile(), bytes.ReplaceAll(sample(t, "ledger-v1.json"), []byte(proc.BootID()), []byte("old")), 0o644))
	if ledger, err := s.Read(); err != nil || len(ledger.Leases) > 0 {
		t.Errorf("got %+v, %v", ledger, err)
	}
}

func TestTheLockIsPrivateAndHasADeadline(t *testing.T) {
	s := newStore(t)
	must(t, s.Update(t.Context(), func(*Ledger) error {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		if s.Update(ctx, func(*Ledger) error { return nil }) == nil {
			t.Error("the lock has two holders")
		}
		return nil
	}))
	if info, err := os.Stat(filepath.Join(s.StateDir, "lock")); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("got %v, %v", info, err)
	}
	must(t, os.Chmod(s.StateDir, 0o777))
	if err := s.Update(t.Context(), func(*Ledger) error { return nil }); err == nil {
		t.Error("root writes where anyone can")
	}
}

func FuzzStored(f *testing.F) {
	f.Add(sample(f, "ledger-v1.json"))
	f.Add(sample(f, "drains-v1.json"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if ledger, err := decodeLedger(data); err == nil && (ledger.Version != formatVersion || ledger.Leases == nil) {
			t.Errorf("accepted %+v", ledger)
		}
		if drains, err := decodeDrains(data); err == nil && drains.Version != formatVersion {
			t.Errorf("accepted %+v", drains)
		}
	})
}
