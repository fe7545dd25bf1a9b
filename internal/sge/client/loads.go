package client

import (
	"context"
	"strings"
)

// Loads returns, by host, the values of some complexes as the scheduler sees them.
func (c Client) Loads(ctx context.Context, names ...string) (map[string]Settings, error) {
	out, err := c.Run(ctx, "qhost", "-xml", "-F", strings.Join(names, ","))
	if err != nil {
		return nil, err
	}
	return ParseLoads(out)
}

// ParseLoads reads the output of qhost -xml -F.
func ParseLoads(data []byte) (map[string]Settings, error) {
	var doc struct {
		Hosts []struct {
			Name   string `xml:"name,attr"`
			Values []struct {
				Name  string `xml:"name,attr"`
				Value string `xml:",chardata"`
			} `xml:",any"`
		} `xml:"host"`
	}
	err := DecodeXML(data, &doc)
	loads := map[string]Settings{}
	for _, host := range doc.Hosts {
		for _, v := range host.Values {
			loads[host.Name] = append(loads[host.Name], Setting{Name: v.Name, Value: v.Value})
		}
	}
	delete(loads, "global")
	return loads, err
}
