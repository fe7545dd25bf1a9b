package gpu

import "encoding/json"

// UnmarshalJSON also takes a bare code, which is how people write a simulation file.
func (x *Xid) UnmarshalJSON(data []byte) error {
	if len(data) == 0 || data[0] != '{' {
		return json.Unmarshal(data, &x.Code)
	}
	type fields Xid
	return json.Unmarshal(data, (*fields)(x))
}
