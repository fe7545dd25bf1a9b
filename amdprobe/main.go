// Command amdprobe prints a host's AMD GPUs as JSON. It is a program of its own because a read of the driver's files can hang.
package main

import (
	"encoding/json"
	"fmt"
	"os"

	"github.com/gpulease/gpulease/internal/probe/amd"
)

func main() {
	sysfs := append(os.Args, "/sys")[1]
	inventory, err := amd.NewHost(sysfs).Read()
	if err == nil {
		err = json.NewEncoder(os.Stdout).Encode(inventory)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(amd.HelperFailed)
	}
}
