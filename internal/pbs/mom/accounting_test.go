package mom

import "testing"

func TestSpansHosts(t *testing.T) {
	for places, want := range map[string]bool{
		"": false, "node1:15002/0*6+node1:15002/1": false, "node1\nnode1\n": false,
		"node1:15002/0+node2:15002/0+node1:15002/1": true, "node1/0-3+node10/0": true, "node1\nnode2\n": true,
	} {
		if SpansHosts(places) != want {
			t.Errorf("%q: want %v", places, want)
		}
	}
}
