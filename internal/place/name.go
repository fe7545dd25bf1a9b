package place

import (
	"strconv"
	"strings"
)

// SplitName reads the job name convention: "G0-train", "g1_train" and "G0+1-train" name
// the cards that a job uses. It returns their indices and the rest of the name,
// or no indices and the whole name.
func SplitName(name string) (indices []int, rest string) {
	end := strings.IndexAny(name, "-_")
	if end < 2 || name[0] != 'G' && name[0] != 'g' {
		return nil, name
	}
	for field := range strings.SplitSeq(name[1:end], "+") {
		index, err := strconv.Atoi(field)
		if err != nil || len(field) > 2 || field != strconv.Itoa(index) { // neither "G1000-genomes" nor "g09_opt" names a GPU
			return nil, name
		}
		indices = append(indices, index)
	}
	return indices, name[end+1:]
}
