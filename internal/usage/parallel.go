package usage

import "iter"

// mapAhead yields convert's result for each batch, in their order. It works a few batches ahead, on other processors.
func mapAhead[In, Out any](batches iter.Seq[In], convert func(In) Out) iter.Seq[Out] {
	const batchesAhead = 8
	return func(yield func(Out) bool) {
		var pending []chan Out
		for batch := range batches {
			done := make(chan Out, 1)
			go func() { done <- convert(batch) }()
			pending = append(pending, done)
			if len(pending) == batchesAhead {
				if !yield(<-pending[0]) {
					return
				}
				pending = pending[1:]
			}
		}
		for _, done := range pending {
			if !yield(<-done) {
				return
			}
		}
	}
}

// formatRows yields format's result for each row, in their order. It calls format on several processors at once.
func formatRows[T any](rows iter.Seq[Row], format func(*Row) T) iter.Seq[T] {
	const batchRows = 256
	batches := func(yield func([]Row) bool) {
		batch := make([]Row, 0, batchRows)
		for row := range rows {
			batch = append(batch, row)
			if len(batch) == batchRows {
				if !yield(batch) {
					return
				}
				batch = make([]Row, 0, batchRows)
			}
		}
		yield(batch)
	}
	formatBatch := func(batch []Row) []T {
		formatted := make([]T, len(batch))
		for i := range batch {
			formatted[i] = format(&batch[i])
		}
		return formatted
	}
	return func(yield func(T) bool) {
		for batch := range mapAhead(batches, formatBatch) {
			for _, formatted := range batch {
				if !yield(formatted) {
					return
				}
			}
		}
	}
}
