package gpu

// State says whether a device can be given out.
type State string

// The states, as `gpulease status --json` prints them.
const (
	Free        State = "free"
	Leased      State = "leased"      // in the ledger, or its gate is held
	Busy        State = "busy"        // used from outside
	Unavailable State = "unavailable" // faulty, drained or excluded
)

// Candidate is a device with its state, and the reason when that is not Free.
type Candidate struct {
	Device
	State  State
	Reason string
}
