package main

import (
	"context"
	"fmt"
	"strings"
)

const (
	// mostOnPostgres is as many processes as it is given.
	mostOnPostgres = 2000
	// burstAt is the audience for which throughput is measured.
	burstAt = 1000
)

var audiences = []int{1, 10, 100, 1000, 2000, 15000}

// fanOutSample is one turn. Times are in ms.
type fanOutSample struct{ roundTrip, lastDelivery, singly, batched float64 }

// point is NOTIFY's round trip in ms at some number of listeners.
type point struct{ listeners, roundTrip float64 }

func fanOut(ctx context.Context, l *lab) error {
	lines := []string{"| Listeners | Channels | Measure | Postgres | pgherald | Advantage |", "|---|---|---|---|---|---|"}
	var curves [2][]point
	for _, shared := range []bool{true, false} {
		for _, listeners := range audiences {
			channels := listeners
			if shared {
				channels = 1
			}
			title := fmt.Sprintf("%d listeners, %d channels", listeners, channels)
			if !strings.Contains(title, *match) || !shared && listeners == 1 {
				continue
			}
			samples, memory, err := compareFanOut(ctx, l, title, listeners, channels)
			if err != nil {
				return fmt.Errorf("%s: %w", title, err)
			}
			row := func(measure, format string, higherIsBetter bool, of func(fanOutSample) float64) {
				ours, theirs, advantage := median(samples[1], of), "", ""
				if len(samples[0]) > 0 {
					value := median(samples[0], of)
					ratio := value / ours
					if higherIsBetter {
						ratio = 1 / ratio
					}
					theirs, advantage = fmt.Sprintf(format, value), fmt.Sprintf("%.1f×", ratio)
				}
				lines = append(lines, fmt.Sprintf("| %d | %d | %s | %s | "+format+" | %s |", listeners, channels, measure, theirs, ours, advantage))
			}
			roundTrip := func(s fanOutSample) float64 { return s.roundTrip }
			row("NOTIFY round trip", "%.3f ms", false, roundTrip)
			row("Last delivery", "%.3f ms", false, func(s fanOutSample) float64 { return s.lastDelivery })
			if listeners == burstAt && shared {
				row("Deliveries, 1 per transaction", "%.0f/s", true, func(s fanOutSample) float64 { return s.singly })
				row("Deliveries, 100 per transaction", "%.0f/s", true, func(s fanOutSample) float64 { return s.batched })
			}
			if listeners > mostOnPostgres {
				lines = append(lines, fmt.Sprintf("| %d | %d | Memory per idle listener | | %.1f KiB | |", listeners, channels, memory/1024))
			}
			for side := range curves {
				if shared && len(samples[side]) > 0 {
					curves[side] = append(curves[side], point{float64(listeners), median(samples[side], roundTrip)})
				}
			}
		}
	}
	fmt.Println(strings.Join(lines, "\n"))
	if *plotPath == "" || *match != "" {
		return nil
	}
	return plot(*plotPath, curves[0], curves[1])
}

// compareFanOut returns the turns of Postgres and of pgherald, and pgherald's bytes per listener.
func compareFanOut(ctx context.Context, l *lab, title string, listeners, channels int) (samples [2][]fanOutSample, memory float64, err error) {
	var growth []int
	for round := range *rounds {
		progress("%s: round %d of %d", title, round+1, *rounds)
		// The audiences never exist together: listeners on Postgres would slow the other's NOTIFY too.
		if listeners <= mostOnPostgres {
			sample, err := fanOutTurn(ctx, l.postgres.Port, listeners, channels, func() {})
			if err != nil {
				return samples, 0, err
			}
			samples[0] = append(samples[0], sample)
			if err := l.postgres.Restart(ctx); err != nil { // waits for its processes to be gone
				return samples, 0, err
			}
		}
		proxy, err := l.startPgherald(ctx)
		if err != nil {
			return samples, 0, err
		}
		before, _ := proxy.residentBytes()
		sample, err := fanOutTurn(ctx, proxy.port, listeners, channels, func() {
			after, _ := proxy.residentBytes()
			growth = append(growth, after-before)
		})
		if proxy.stop(); err != nil {
			return samples, 0, err
		}
		samples[1] = append(samples[1], sample)
	}
	return samples, median(growth, func(bytes int) float64 { return float64(bytes) / float64(listeners) }), nil
}

func fanOutTurn(ctx context.Context, port, listeners, channels int, gathered func()) (sample fanOutSample, err error) {
	a, err := gather(ctx, port, listeners, channels)
	if err != nil {
		return sample, err
	}
	defer a.close()
	gathered()
	if sample.roundTrip, sample.lastDelivery, err = a.latency(*turn); err != nil || listeners != burstAt || channels != 1 {
		return sample, err
	}
	if sample.singly, err = a.burst(*turn, 1); err != nil {
		return sample, err
	}
	sample.batched, err = a.burst(*turn, 100)
	return sample, err
}
