package main

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strconv"
	"time"
)

const (
	fleetGateways      = 3
	fleetListeners     = 10000 // on each gateway
	fleetNotifications = 20
)

var fleetPort = flag.Int("fleet-port", 0, "for -only fleet-audience, which the gateway benchmark runs by itself: the gateway's port")

// gateways compares a gateway with its hub, and then fills several.
func gateways(ctx context.Context, l *lab) error {
	probe, err := net.Listen("tcp", address(0))
	if err != nil {
		return err
	}
	grpcAddr := probe.Addr().String()
	if err := probe.Close(); err != nil {
		return err
	}
	hub, err := l.startPgherald(ctx, "--grpc-listen", grpcAddr)
	if err != nil {
		return err
	}
	defer hub.stop()
	var fleet []*pooler
	for range fleetGateways {
		gateway, err := start(ctx, func(port int) (*exec.Cmd, error) {
			return exec.CommandContext(ctx, l.binary, "gateway", "--hub", grpcAddr, "--upstream", l.postgres.DSN("postgres"),
				"--listen", address(port), "--auth", "trust", "--log-level", "warn"), nil
		})
		if err != nil {
			return err
		}
		defer gateway.stop()
		fleet = append(fleet, gateway)
	}
	if err := compareGateway(ctx, hub, fleet[0]); err != nil {
		return err
	}
	return fillFleet(ctx, hub, fleet)
}

func compareGateway(ctx context.Context, hub, gateway *pooler) error {
	var single, crowd [2][]fanOutSample
	for round := range *rounds {
		progress("a gateway beside a single process: round %d of %d", round+1, *rounds)
		for side, p := range []*pooler{hub, gateway} {
			one, err := fanOutTurn(ctx, p.port, 1, 1, func() {})
			if err != nil {
				return err
			}
			many, err := fanOutTurn(ctx, p.port, burstAt, 1, func() {})
			if err != nil {
				return err
			}
			single[side], crowd[side] = append(single[side], one), append(crowd[side], many)
		}
	}
	fmt.Println("| Listeners | Measure | Single process | Gateway | Difference |\n|---|---|---|---|---|")
	delay := func(listeners int, samples [2][]fanOutSample) {
		of := func(s fanOutSample) float64 { return s.lastDelivery }
		direct, relayed := median(samples[0], of), median(samples[1], of)
		fmt.Printf("| %d | Last delivery | %.3f ms | %.3f ms | %+.3f ms |\n", listeners, direct, relayed, relayed-direct)
	}
	rate := func(perTransaction int, of func(fanOutSample) float64) {
		direct, relayed := median(crowd[0], of), median(crowd[1], of)
		fmt.Printf("| %d | Deliveries, %d per transaction | %.0f/s | %.0f/s | %.2f× |\n", burstAt, perTransaction, direct, relayed, relayed/direct)
	}
	delay(1, single)
	delay(burstAt, crowd)
	rate(1, func(s fanOutSample) float64 { return s.singly })
	rate(100, func(s fanOutSample) float64 { return s.batched })
	return nil
}

// fillFleet gives each gateway's listeners a process of their own, since one may not open so many files.
func fillFleet(ctx context.Context, hub *pooler, fleet []*pooler) error {
	progress("connecting %d listeners to each of %d gateways", fleetListeners, len(fleet))
	self, err := os.Executable()
	if err != nil {
		return err
	}
	var reports []*bufio.Scanner
	for _, gateway := range fleet {
		cmd := exec.CommandContext(ctx, self, "-only", "fleet-audience", "-fleet-port", strconv.Itoa(gateway.port))
		cmd.Stderr = os.Stderr
		output, err := cmd.StdoutPipe()
		if err != nil {
			return err
		}
		if err := cmd.Start(); err != nil {
			return err
		}
		defer (&pooler{cmd: cmd}).stop()
		reports = append(reports, bufio.NewScanner(output))
	}
	awaitAll := func() error {
		for _, report := range reports {
			if !report.Scan() {
				return errors.New("an audience has failed")
			}
		}
		return nil
	}
	if err := awaitAll(); err != nil {
		return err
	}
	resident, err := fleet[len(fleet)-1].residentBytes()
	if err != nil {
		return err
	}
	stage, err := gather(ctx, hub.port, 0, 1)
	if err != nil {
		return err
	}
	defer stage.close()
	var took []time.Duration
	for range fleetNotifications {
		began := time.Now()
		if err := errors.Join(stage.publish(1), awaitAll()); err != nil {
			return err
		}
		took = append(took, time.Since(began))
	}
	fmt.Printf("\n%d gateways, %d listeners on one channel: each got all %d notifications in order; last delivery %.0f ms; %.0f MiB resident per gateway\n",
		len(fleet), len(fleet)*fleetListeners, fleetNotifications, 1000*median(took, time.Duration.Seconds), float64(resident)/(1<<20))
	return nil
}

// fleetAudience prints a line once it listens, and another each time that all its listeners have a notification.
func fleetAudience(ctx context.Context) error {
	a, err := gather(ctx, *fleetPort, fleetListeners, 1)
	if err != nil {
		return err
	}
	defer a.close()
	for count := range fleetNotifications + 1 {
		if err := a.await(count); err != nil {
			return err
		}
		fmt.Println(count)
	}
	return nil
}
