// Package web serves the health checks, the metrics, and the web console with its API.
//
// The health checks tell nothing but their verdict, and are open to all. The
// metrics and the page show names of databases, roles and channels. With a
// password they require it. Without one they are served only where logins need none
// either, to a peer on loopback with a loopback name in the Host header, which
// keeps out a web page that points its own name at 127.0.0.1.
//
// Jobs' contents and all changes also need Site.Admin. A browser sends a password
// that it has stored with any site's request, so changes from another site are refused.
package web

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sync/semaphore"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/internal/jobtrust"
)

const (
	maxConnections = 256 // so that HTTP cannot use up the clients' descriptors
	requestTimeout = 30 * time.Second
)

//go:embed page
var page embed.FS

// Site is the console of one cluster. It needs every exported field set before use.
type Site struct {
	Monitor  *monitor.Monitor
	Log      *slog.Logger
	Password func() string // "" if there is none
	// TrustsLoopback says that any account on this machine may log in to Postgres as any role.
	TrustsLoopback func() bool
	// Admin allows jobs' contents and changes.
	Admin func() bool
	// Trust says where the service role may call the job schema.
	Trust jobtrust.Policy

	all         Sites
	history     history
	connections *semaphore.Weighted // to Postgres
}

// Sites has one for each cluster. The first is also served at the root.
type Sites []*Site

// Run serves until ctx ends, and closes the listener.
func (sites Sites) Run(ctx context.Context, listener net.Listener) error {
	first := sites[0]
	files, err := fs.Sub(page, "page")
	if err != nil {
		return err
	}
	errorLog := slog.NewLogLogger(first.Log.Handler(), slog.LevelWarn)
	routes := http.NewServeMux()
	routes.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "ok") })
	routes.HandleFunc("GET /readyz", sites.serveReadiness)
	routes.Handle("GET /metrics", first.guard(metricsHandler(sites, errorLog)))
	first.addConsole(routes, files)

	var recorders sync.WaitGroup
	defer recorders.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	for _, s := range sites {
		s.all, s.connections = sites, semaphore.NewWeighted(maxDatabaseConnections)
		if len(sites) > 1 {
			s.addUnderName(routes, files)
		}
		recorders.Go(func() { s.history.recordSamples(ctx, s.Monitor) })
		recorders.Go(func() { s.history.recordQueues(ctx, s.Monitor) })
	}

	server := &http.Server{
		Handler: http.NewCrossOriginProtection().Handler(routes), ErrorLog: errorLog, MaxHeaderBytes: 32 << 10,
		ReadTimeout: 10 * time.Second, WriteTimeout: requestTimeout, IdleTimeout: requestTimeout,
		BaseContext: func(net.Listener) context.Context { return ctx },
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(netutil.LimitListener(listener, maxConnections)); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func (s *Site) addConsole(routes *http.ServeMux, files fs.FS) {
	routes.Handle("GET /", s.guard(http.FileServerFS(files)))
	s.addAPI(routes)
}

// addUnderName serves the console at /clusters/NAME/. The page finds the API beside itself.
func (s *Site) addUnderName(routes *http.ServeMux, files fs.FS) {
	own, prefix := http.NewServeMux(), "/clusters/"+s.Monitor.Cluster
	s.addConsole(own, files)
	routes.Handle("GET "+prefix+"/", http.StripPrefix(prefix, own))
	routes.Handle("POST "+prefix+"/", http.StripPrefix(prefix, own))
}

// serveReadiness fails only if no cluster can be used: another process would do no better for one that is down.
func (sites Sites) serveReadiness(w http.ResponseWriter, _ *http.Request) {
	var reasons []string
	for _, s := range sites {
		reason := s.Monitor.Unready()
		if reason == "" {
			_, _ = fmt.Fprintln(w, "ok") // the prober has gone, if this fails
			return
		}
		reasons = append(reasons, reason)
	}
	slices.Sort(reasons)
	http.Error(w, strings.Join(slices.Compact(reasons), "; "), http.StatusServiceUnavailable)
}

func (s *Site) guard(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		_, given, _ := r.BasicAuth()
		switch password := s.Password(); {
		case password != "" && !equalSecrets(given, password):
			w.Header().Set("WWW-Authenticate", `Basic realm="pgherald", charset="UTF-8"`)
			http.Error(w, "give any user name, and http_password", http.StatusUnauthorized)
		case password == "" && (!s.TrustsLoopback() || !isLoopback(r.RemoteAddr) || !isLoopback(r.Host)):
			http.Error(w, "set http_password: without it this is served only on loopback, and only if auth is trust", http.StatusForbidden)
		default:
			next.ServeHTTP(w, r)
		}
	})
}

// equalSecrets compares digests, so that its time tells not even the length.
func equalSecrets(a, b string) bool {
	first, second := sha256.Sum256([]byte(a)), sha256.Sum256([]byte(b))
	return subtle.ConstantTimeCompare(first[:], second[:]) == 1
}

func isLoopback(address string) bool {
	host := (&url.URL{Host: address}).Hostname()
	return host == "localhost" || net.ParseIP(host).IsLoopback()
}
