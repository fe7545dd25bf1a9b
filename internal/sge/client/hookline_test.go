package client

import (
	"reflect"
	"testing"

	"github.com/gpulease/gpulease/internal/sys/install"
)

func TestHookLinesSurviveTheQueueSetting(t *testing.T) {
	// What follows --then may be the submitter's, such as $stdout_path, and is never an option.
	line := HookLine{ByDefault: Charge{0.5, PerSlot}, Starter: "/s", Relation: Chained, Old: []string{"admin@/p", "--default", "9/JOB"}}
	if got, ours := ParseHookLine(line.Format(install.Tree{Prefix: "/opt/g"}, "prolog")); !ours || !reflect.DeepEqual(got, line) {
		t.Errorf("got %+v", got)
	}
	if _, ours := ParseHookLine("root@/opt/site/launch prolog"); ours {
		t.Error("another program is taken for ours")
	}
}
