package main

import (
	"fmt"
	"math"
	"os"
	"strings"
)

// plot draws both curves on logarithmic axes, from 1 to 20,000 listeners and from 0.03 to 300 ms.
func plot(path string, postgres, pgherald []point) error {
	const left, right, top, bottom = 70.0, 620.0, 40.0, 290.0
	x := func(listeners float64) float64 { return left + (right-left)*math.Log10(listeners)/math.Log10(20000) }
	y := func(ms float64) float64 { return bottom - (bottom-top)*math.Log10(ms/0.03)/4 }

	var svg strings.Builder
	add := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	add(`<svg xmlns="http://www.w3.org/2000/svg" width="640" height="340" font-family="sans-serif" font-size="13" fill="#333">`)
	add(`<rect width="640" height="340" fill="white"/>`)
	add(`<text x="%.0f" y="24" font-size="15">NOTIFY round trip, median</text>`, left)
	add(`<text x="%.0f" y="330" text-anchor="middle">listeners on the channel</text>`, (left+right)/2)
	for _, ms := range []float64{0.1, 1, 10, 100} {
		add(`<path d="M%.0f %.1fH%.0f" stroke="#ddd"/><text x="%.0f" y="%.1f" text-anchor="end">%g ms</text>`, left, y(ms), right, left-8, y(ms)+4, ms)
	}
	for _, listeners := range []float64{1, 10, 100, 1000, 10000} {
		add(`<path d="M%.1f %.0fV%.0f" stroke="#ddd"/><text x="%.1f" y="%.0f" text-anchor="middle">%.0f</text>`, x(listeners), top, bottom, x(listeners), bottom+18, listeners)
	}
	for _, curve := range []struct {
		name, colour string
		points       []point
	}{{"Postgres", "#b5530b", postgres}, {"pgherald", "#1a66b3", pgherald}} {
		var line []string
		for _, p := range curve.points {
			line = append(line, fmt.Sprintf("%.1f,%.1f", x(p.listeners), y(p.roundTrip)))
			add(`<circle cx="%.1f" cy="%.1f" r="3.5" fill="%s"/>`, x(p.listeners), y(p.roundTrip), curve.colour)
		}
		last := curve.points[len(curve.points)-1]
		add(`<polyline points="%s" fill="none" stroke="%s" stroke-width="2"/>`, strings.Join(line, " "), curve.colour)
		add(`<text x="%.1f" y="%.1f" text-anchor="end" fill="%s">%s</text>`, x(last.listeners)-6, y(last.roundTrip)-10, curve.colour, curve.name)
	}
	add(`</svg>`)
	return os.WriteFile(path, []byte(svg.String()), 0o644)
}
