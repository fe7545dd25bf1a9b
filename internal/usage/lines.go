package usage

import (
	"bufio"
	"iter"
	"strings"
)

const (
	batchBytes   = 32 << 10
	batchesAhead = 8
)

// parsedLine is a line of a usage file that is not empty.
type parsedLine struct {
	number int
	record Record
	err    error
}

// parseLines yields the lines in their order. It parses a few batches ahead, on other processors.
func parseLines(lines *bufio.Scanner) iter.Seq[*parsedLine] {
	return func(yield func(*parsedLine) bool) {
		var pending []chan []parsedLine
		for count, more := 0, true; more || len(pending) > 0; {
			if more && len(pending) < batchesAhead {
				batch, first, done := nextBatch(lines), count+1, make(chan []parsedLine, 1)
				go func() { done <- parseBatch(batch, first) }()
				pending, count, more = append(pending, done), count+len(batch), len(batch) > 0 && lines.Err() == nil
				continue
			}
			parsed := <-pending[0]
			pending = pending[1:]
			for i := range parsed {
				if !yield(&parsed[i]) {
					return
				}
			}
		}
	}
}

func nextBatch(lines *bufio.Scanner) (batch []string) {
	for size := 0; size < batchBytes && lines.Scan(); size += len(lines.Bytes()) + 1 {
		batch = append(batch, lines.Text())
	}
	return batch
}

func parseBatch(batch []string, firstNumber int) []parsedLine {
	parsed := make([]parsedLine, 0, min(len(batch), batchBytes/256))
	for i, line := range batch {
		line = strings.TrimSpace(strings.TrimPrefix(line, "\uFEFF"))
		if line != "" {
			record, err := parse(line)
			parsed = append(parsed, parsedLine{firstNumber + i, record, err})
		}
	}
	return parsed
}
