package usage

import (
	"bufio"
	"iter"
	"strings"
)

const batchBytes = 32 << 10

// parsedLine is a line of a usage file that is not empty.
type parsedLine struct {
	number int
	record Record
	err    error
}

type lineBatch struct {
	firstNumber int
	lines       []string
}

// parseLines yields the lines in their order.
func parseLines(lines *bufio.Scanner) iter.Seq[*parsedLine] {
	batches := func(yield func(lineBatch) bool) {
		for count := 0; lines.Err() == nil; {
			batch := nextBatch(lines)
			if len(batch) == 0 || !yield(lineBatch{count + 1, batch}) {
				return
			}
			count += len(batch)
		}
	}
	return func(yield func(*parsedLine) bool) {
		for parsed := range mapAhead(batches, parseBatch) {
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

func parseBatch(batch lineBatch) []parsedLine {
	parsed := make([]parsedLine, 0, min(len(batch.lines), batchBytes/256))
	for i, line := range batch.lines {
		line = strings.TrimSpace(strings.TrimPrefix(line, "\uFEFF"))
		if line != "" {
			record, err := parse(line)
			parsed = append(parsed, parsedLine{batch.firstNumber + i, record, err})
		}
	}
	return parsed
}
