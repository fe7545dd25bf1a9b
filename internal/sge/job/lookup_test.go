package job

import (
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/sge/client"
)

func noDefault() (client.Charge, error) { return client.Charge{}, nil }

func TestRecordedQstat(t *testing.T) {
	b, err := parseDetail(recorded(t, "qstat-j.xml"), Spool{Job: 32, Task: 1}, "gpu", "node1")
	if asked, _ := b.Find("gpu"); err != nil || b.Owner != "alice" || b.UID != 61002 || asked.Amount != 2 || b.Submitted.Unix() != 1798199498 {
		t.Errorf("got %+v, %v", b, err)
	}
	if _, err := parseDetail(recorded(t, "qstat-j-unknown.xml"), Spool{Job: 32, Task: 1}, "gpu", "node1"); err == nil {
		t.Error("an unknown job passes for one without a request")
	}
}

// resourceMapJob follows the field names in the source of Open Cluster Scheduler 9. It is not a recording.
func resourceMapJob(grants string) []byte {
	return []byte(`<detailed_job_info><djob_info><element><JB_job_number>7</JB_job_number>
	<JB_submission_time>1798199498123456</JB_submission_time>
	<JB_env_list><job_sublist><VA_variable>SGE_HGR_gpu</VA_variable><VA_value>gpu0 gpu1 gpu2</VA_value></job_sublist></JB_env_list>
	<JB_request_set_list><element><JRS_scope>0</JRS_scope><JRS_hard_resource_list><element>
	<CE_name>gpu</CE_name><CE_valtype>10</CE_valtype><CE_doubleval>2</CE_doubleval><CE_consumable>3</CE_consumable>
	</element></JRS_hard_resource_list></element></JB_request_set_list>
	<JB_ja_tasks><element><JAT_task_number>1</JAT_task_number><JAT_granted_resources_list>` + grants +
		`</JAT_granted_resources_list></element></JB_ja_tasks></element></djob_info></detailed_job_info>`)
}

func mapGrant(host string, amount int, ids ...string) string {
	var units string
	for _, id := range ids {
		units += "<element><RESL_value>" + id + "</RESL_value></element>"
	}
	return fmt.Sprintf("<element><GRU_name>gpu</GRU_name><GRU_amount>%d</GRU_amount><GRU_host>%s</GRU_host>"+
		"<GRU_resource_map_list>%s</GRU_resource_map_list></element>", amount, host, units)
}

func TestTheSchedulersOwnGrantIsHonoured(t *testing.T) {
	const uuid = "GPU-5d1f0c9e-0000-4000-8000-000000000001"
	for _, test := range []struct {
		grants, refusal string
		count           int
		only            []string
	}{
		{grants: mapGrant("node2", 2, "gpu0", "gpu1") + mapGrant("node1.example.org", 2, "gpu3", uuid), count: 2, only: []string{"3", uuid}},
		{grants: mapGrant("node1", 2, "1", "1"), count: 1, only: []string{"1"}},
		{grants: mapGrant("node1", 3), count: 3},
		{grants: mapGrant("node2", 2, "gpu0", "gpu1")},
		{grants: mapGrant("node1", 1, "left"), refusal: "names no GPU"},
		{refusal: "does not say which"},
	} {
		b, err := parseDetail(resourceMapJob(test.grants), Spool{Job: 7, Task: 1}, "gpu", "node1")
		if err != nil || b.Submitted.Unix() != 1798199498 {
			t.Fatal(b, err)
		}
		request, err := b.Request(config.Default(), noDefault)
		if (err != nil) != (test.refusal != "") || !strings.Contains(fmt.Sprint(err), test.refusal) ||
			request.Count != test.count || !reflect.DeepEqual(request.Only, test.only) {
			t.Errorf("%s: got %+v, %v", test.grants, request, err)
		}
	}
}

func FuzzQstat(f *testing.F) {
	f.Add(recorded(f, "qstat-j.xml"))
	f.Add(resourceMapJob(mapGrant("node1", 1, "gpu0")))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, job := range []int64{7, 32} {
			b, _ := parseDetail(data, Spool{Job: job, Task: 1}, "gpu", "node1")
			if request, _ := b.Request(config.Default(), noDefault); request.Count < 0 {
				t.Errorf("got %+v", request)
			}
		}
	})
}

func FuzzHostfile(f *testing.F) {
	f.Add("node2 2 all.q@node2 UNDEFINED\nnode3 1 all.q@node3 UNDEFINED\n")
	f.Fuzz(func(t *testing.T, content string) {
		if slots, master, err := parseHostfile(content); err == nil && (master == "" || len(slots) == 0) {
			t.Errorf("accepted %q", content)
		}
	})
}

func recorded(t testing.TB, name string) []byte {
	data, err := os.ReadFile("../testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return data
}
