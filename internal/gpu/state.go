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
	// Excluded is set for a device that is no part of the pool.
	Excluded bool
	// NoGuests is set where not even a command that would share may run: on a job's GPU, or a faulty one.
	NoGuests bool
	Commands int // how many qwrap commands hold it
	// Shared is set for a device that the configuration sets aside for shares.
	Shared bool
	// RoomMiB is the largest share that the device can take now.
	RoomMiB int64
}
