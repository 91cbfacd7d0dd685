package throwaway

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Benchmarks are a program's measurements, by the names that its flag -only takes.
type Benchmarks map[string]func(context.Context) error

// Run runs those that only names, separated by commas, in that order. It runs none if a name is unknown.
func (b Benchmarks) Run(ctx context.Context, only string) error {
	names := strings.Split(only, ",")
	for _, name := range names {
		if b[name] == nil {
			return fmt.Errorf("-only: no benchmark %q among %v", name, slices.Sorted(maps.Keys(b)))
		}
	}
	for _, name := range names {
		if err := b[name](ctx); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

// Median returns the middle one of the samples, or the mean of the two in the middle.
func Median(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
